"""The BERT recipe's settings and presets."""

from dataclasses import dataclass, replace
from typing import Literal

from common.files import MinusOne, Reading, Splitting
from common.runtime import InputError
from common.settings import (
    ClassColumns,
    Count,
    EvalSettings,
    Fraction,
    Free,
    PredictToFile,
    PretrainedEncoder,
    Recipe,
    Settings,
    changed_default,
)


@dataclass(frozen=True, kw_only=True)
class TextOptions(Reading):
    text_column: str | None = None
    """The text's column, by name or by number from 1. Default: found."""
    pair_column: str | None = None
    """The second text's column, for pairs."""


@dataclass(frozen=True, kw_only=True)
class LabelOptions(TextOptions):
    label_column: str | None = None
    """The label's column, or several columns of 0 and 1 with commas between. Default: found."""


@dataclass(frozen=True, kw_only=True)
class Config(Splitting, LabelOptions, Settings):
    """Fine-tunes an encoder on a GLUE task's folder, a folder of train, dev and test tables, or one table."""

    model: Free[str]
    """A Hugging Face encoder or decoder, by name or folder. A folder is known by its content."""
    task: Literal["auto", "classification", "multi-label", "regression"] = "auto"
    """What the labels are. Default: found from the training data."""
    minus_one: MinusOne = changed_default("ask", was="label")
    """What the label -1 means. Default: a label if the others are 0 and 1, or negative too."""
    max_length: Count = 128
    """Longer rows are cut to this many tokens."""
    dropout: Fraction | None = None
    """Every dropout rate of the encoder and its head. Default: the model's own."""
    label_smoothing: Fraction = 0.0
    """The fraction of each training target that is spread evenly over the classes."""
    pack: bool = False
    """Lay rows end to end instead of padding them: faster, with other dropout masks."""
    cpu_dropout: bool = False
    """On a CPU, draw dropout's masks in bulk: faster, with other masks."""
    varlen: bool = False
    """With --pack: keep rows apart by attention kernels for variable lengths, not by a mask. For CUDA."""
    balance_classes: bool = False
    """Draw every class equally often, with replacement."""
    check_scale: bool = changed_default(True, was=False)
    """Refuse scores that are mostly over 100 in size, which a model's head is too slow to reach."""

    def check(self) -> None:
        super().check()
        if self.varlen and not self.pack:
            raise InputError("--varlen is a way of packing, so it needs --pack")
        if self.varlen and (self.exact or self.compile):
            raise InputError("--varlen is not shown to work with --exact or --compile")


@dataclass(frozen=True, kw_only=True)
class Packing:
    pack: bool = True
    """Lay rows end to end instead of padding them: faster, and the same up to rounding."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(PretrainedEncoder, Packing, LabelOptions, EvalSettings):
    """Scores a model on a labelled table, or on a folder's dev and test tables."""


@dataclass(frozen=True, kw_only=True)
class PredictConfig(Packing, ClassColumns, TextOptions, PredictToFile):
    """Labels a table, or a file with a text on each line. The output is .jsonl, .csv or .tsv."""

    keep_columns: bool = False
    """Write each row's own columns before its prediction."""


def base() -> Config:
    """BERT-base with the usual GLUE settings."""
    usual = Config(model="google-bert/bert-base-uncased", lr=2e-5, global_batch=32, epochs=3, warmup=0.1)
    return replace(usual, pack=True, cpu_dropout=True)


def laptop() -> Config:
    """A 23-million-parameter encoder, for a CPU."""
    return replace(base(), model="sentence-transformers/all-MiniLM-L6-v2", lr=1e-4)


RECIPE = Recipe({"base": base, "laptop": laptop}, "base", EvalConfig, PredictConfig)
