"""The tagging recipe's settings and presets."""

from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from common.files import Reading, Splitting
from common.settings import (
    Count,
    EvalSettings,
    Fraction,
    Free,
    PredictToFile,
    PretrainedEncoder,
    Recipe,
    Settings,
)


@dataclass(frozen=True, kw_only=True)
class Columns:
    word_column: str | None = None
    """The words' column, by name or by number from 1. Default: found."""
    tag_column: str | None = None
    """The tags' column, likewise. Default: CoNLL's last, CoNLL-U's upos, or a table's tags or ner_tags."""
    sentence_column: str | None = None
    """With a word in each row: a column of sentence ids. Without one, an empty row ends a sentence."""
    tag_names: tuple[str, ...] = ()
    """For data that stores tags as numbers: the names of 0, 1, 2 and so on."""


@dataclass(frozen=True, kw_only=True)
class Config(Splitting, Columns, Reading, Settings):
    """Fine-tunes an encoder to tag words, from a file or a folder of CoNLL, CoNLL-U or tables."""

    model: Free[str]
    """A Hugging Face encoder, by name or folder. A folder is known by its content."""
    max_length: Count = 128
    """A longer text is read in overlapping windows of this many tokens."""
    overlap: Annotated[float, Meta(ge=0, le=0.5)] = 0.25
    """The fraction of a window that it shares with the next."""
    dropout: Fraction | None = None
    """Every dropout rate of the encoder and its head. Default: the model's own."""
    pack: bool = True
    """Lay rows end to end instead of padding them: faster, with other dropout masks."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(PretrainedEncoder, Columns, Reading, EvalSettings):
    """Scores a model on one file, or on a folder's dev and test files. The run's columns are the default."""


@dataclass(frozen=True, kw_only=True)
class PredictConfig(Reading, PredictToFile):
    """Finds the tagged spans in raw text: each line of a text file, or each row of a table."""

    text_column: str | None = None
    """A table's column of texts, by name or by number from 1. Default: found."""
    pre_split: bool = False
    """Spaces alone part the words. Default: words are split as in the training data."""
    keep_columns: bool = False
    """Write each row's own columns before its prediction."""


def base() -> Config:
    """BERT-base with its capitals, which say much about names."""
    return Config(model="google-bert/bert-base-cased", lr=5e-5, global_batch=32, epochs=4, warmup=0.1)


def laptop() -> Config:
    """A 23-million-parameter encoder, for a CPU."""
    return replace(base(), model="sentence-transformers/all-MiniLM-L6-v2", lr=2e-4, epochs=3)


RECIPE = Recipe({"base": base, "laptop": laptop}, "base", EvalConfig, PredictConfig)
