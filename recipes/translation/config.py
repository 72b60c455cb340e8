"""The translation recipe's settings and presets."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta

from common.files import Reading, Splitting
from common.formats.parallel import Direction, PairReading
from common.runtime import InputError
from common.settings import (
    Amount,
    Count,
    EvalSettings,
    Fraction,
    Free,
    PackSettings,
    PredictToFile,
    Pretrained,
    Recipe,
    Settings,
    Whole,
    by_hardware,
    changed_default,
)


@dataclass(frozen=True, kw_only=True)
class Languages:
    src: str | None = None
    """The source language as the files name it, or several with commas between."""
    tgt: str | None = None
    """The target language, or several. Every source is paired with every other target."""

    def directions(self, known: list[Direction]) -> list[Direction]:
        """The directions that both flags give, or else those of the `known` ones that fit."""
        sources, targets = (
            list(dict.fromkeys(re.findall(r"[^,\s]+", text or ""))) for text in (self.src, self.tgt)
        )
        if strange := [name for name in sources + targets if not re.fullmatch(r"[\w-]+", name)]:
            raise InputError(f"{strange[0]!r} is not a language's name, such as en or pt-BR")
        fitting = [(s, t) for s, t in known if s in (sources or [s]) and t in (targets or [t])]
        if sources and targets:
            fitting = [(source, target) for source in sources for target in targets if source != target]
        if not fitting:
            has = f". The model has {', '.join(f'{s} to {t}' for s, t in known)}." if known else ""
            raise InputError(f"give two different languages, as in --src en --tgt de{has}")
        return fitting


@dataclass(frozen=True, kw_only=True)
class ScoredFiles(Languages, PairReading):
    val_files: Free[tuple[str, ...]] = ()
    """Validation sets, each as a source and a target file or as one table. Default: found in --data."""
    test_files: Free[tuple[str, ...]] = ()
    """Test sets, likewise. They are scored at the end, and choose nothing."""


@dataclass(frozen=True, kw_only=True)
class Files(ScoredFiles):
    train_files: Free[tuple[str, ...]] = ()
    """Training sets, likewise. Their names are relative to --data."""


@dataclass(frozen=True, kw_only=True)
class Search:
    beams: Count | None = None
    """The width of the beam search. Default: the run's, or 4."""
    length_penalty: Amount | None = None
    """A translation's log-probability is divided by its length to this power. Default: the run's, or 1."""


@dataclass(frozen=True, kw_only=True)
class Config(Files, Splitting, Search, Settings):
    """Trains a Transformer on parallel text, or fine-tunes a pretrained one."""

    PATHS_FROM_DATA = ("train_files", "val_files", "test_files")

    model: Free[str | None] = None
    """A sequence-to-sequence model to fine-tune, by name or folder. Default: a new Transformer."""
    tokenizer: Free[str | None] = None
    """For a new Transformer: a tokenizer's name, folder or tokenizer.json. Default: learnt from the data."""
    plain_only: bool = changed_default(False, was=True)
    """In --data, find only aligned text, TSV and JSON Lines, and no sets in other formats."""
    vocab_size: Annotated[int, Meta(ge=300, le=2**20)] = 32_000
    """The most subwords that are learnt, for all languages together."""
    prefix: str | None = None
    """Goes before every source; {src} and {tgt} are filled in. Default: T5's own, or <2{tgt}> if needed."""
    language_codes: tuple[str, ...] = ()
    """A multilingual model's code for a language, as in zh=zho_Hant. Default: found."""
    add_characters: bool = changed_default(True, was=False)
    """Add the training data's characters that the vocabulary of --model or --tokenizer lacks."""
    max_unknown: Free[Fraction | None] = changed_default(0.05, was=None)
    """Refuse a vocabulary to which a larger fraction of the targets' tokens is unknown."""
    temperature: Annotated[float, Meta(gt=0)] | None = None
    """Draw directions by their size to the power of 1/T. Default: each pair once an epoch."""
    replacement: bool = changed_default(False, was=True)
    """With --temperature: a pair may come again before all others of its direction have come."""

    min_length: Whole = 1
    """Drop training pairs with a side of fewer subwords."""
    max_length: Annotated[int, Meta(ge=8, le=16_384)] = 250
    """Drop training pairs with a longer side. A longer source is translated in pieces."""
    max_difference: Whole | None = None
    """Drop training pairs whose sides differ by more subwords."""
    max_ratio: Annotated[float, Meta(ge=1)] | None = 3.0
    """Drop training pairs with one side more than this many times the other."""
    ratio_over: Whole = changed_default(8, was=0)
    """--max-ratio holds only where a side has more subwords, since one word may be 1 subword or 5."""

    layers: Count = 6
    """The blocks in a new Transformer's encoder, and in its decoder."""
    decoder_layers: Count | None = None
    """Another number of blocks for the decoder. Default: --layers."""
    width: Annotated[int, Meta(ge=4, multiple_of=2)] = 512
    """The size of a new Transformer's embeddings and hidden states."""
    feed_forward: Count = 2048
    """The inner size of a new Transformer's feed-forward layers."""
    heads: Count = 8
    """A new Transformer's attention heads."""
    norm: Literal["before", "after"] = "before"
    """Where LayerNorm stands in a block. The original has it after, and needs a longer warm-up."""
    init_std: Amount = 0.02
    """The standard deviation of a new Transformer's first weights."""
    dropout: Fraction = 0.1
    """The dropout rate of a new Transformer. A pretrained model keeps its own."""
    label_smoothing: Fraction = 0.1
    """The fraction of each training target that is spread evenly over the vocabulary."""

    def check(self) -> None:
        super().check()
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must divide by --heads {self.heads}")
        if self.language_codes and not (self.model or self.init_from):
            raise InputError("--language-codes needs a --model that has such codes, as mBART and NLLB do")
        if self.tokenizer and (self.model or self.init_from):
            raise InputError("--model and --init-from bring their own vocabulary, so leave out --tokenizer")


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Pretrained, ScoredFiles, Search, EvalSettings):
    """Scores a model on a folder's validation and test sets, or on one table."""

    FOR_MODEL = ("prefix", "language_codes")

    prefix: str | None = None
    """For --model: goes before every source; {src} and {tgt} are filled in. Default: T5's own."""
    language_codes: tuple[str, ...] = ()
    """A multilingual --model's code for a language, as in zh=zho_Hant. Default: found."""


@dataclass(frozen=True, kw_only=True)
class PredictConfig(Languages, Search, Reading, PredictToFile):
    """Translates each line of a text file, or each row of a table."""

    source_column: str | None = None
    """A table's column of sources, by name or number. Default: the one that is named for the language."""
    keep_columns: bool = False
    """Write each row's own columns before its translation."""


@dataclass(frozen=True, kw_only=True)
class PackConfig(Files, PackSettings):
    """Writes parallel text as tar shards, which --data takes in its place."""


def base() -> Config:
    """The base model of "Attention Is All You Need"."""
    return Config(
        norm="after",
        vocab_size=37_000,
        lr=7e-4,
        betas=(0.9, 0.98),
        eps=1e-9,
        weight_decay=0,
        clip=0,
        schedule="inverse-sqrt",
        warmup_steps=4000,
        max_steps=100_000,
        max_tokens=25_000,
        device_tokens=by_hardware(8192),
        group_by_length=True,
        eval_every=5000,
        average_last=5,
        average_every=1500,
        length_penalty=0.6,
    )


def big() -> Config:
    """That paper's big model."""
    return replace(
        base(),
        width=1024,
        feed_forward=4096,
        heads=16,
        dropout=0.3,
        lr=5e-4,
        max_steps=300_000,
        average_last=20,
        average_every=600,
    )


def tiny() -> Config:
    """Wu et al.'s (2021) Transformer-Tiny for Multi30k."""
    return replace(
        base(),
        vocab_size=10_000,
        layers=4,
        width=128,
        feed_forward=256,
        heads=4,
        init_std=0.05,
        dropout=0.3,
        lr=5e-3,
        warmup_steps=2000,
        max_steps=8000,
        max_tokens=8192,
        eval_every=500,
        average_last=10,
        average_every=55,
        beams=5,
        length_penalty=None,
    )


def laptop() -> Config:
    """The tiny model in small steps, for minutes on a CPU."""
    return Config(
        vocab_size=6000,
        layers=3,
        width=128,
        feed_forward=384,
        heads=4,
        init_std=0.05,
        lr=3e-3,
        betas=(0.9, 0.98),
        dropout=0.05,
        warmup=0.1,
        epochs=5,
        max_tokens=1024,
        group_by_length=True,
        eval_every=2500,
    )


def quick() -> Config:
    """The least time to laptop's score: Muon, a shallower decoder and a smaller vocabulary."""
    return replace(
        laptop(),
        vocab_size=4000,
        decoder_layers=2,
        init_std=0.03,
        dropout=0.0,
        optimizer="muon",
        lr=5e-3,
        momentum=0.85,
        betas=(0.8, 0.98),
        weight_decay=0.05,
        schedule="trapezoid",
        warmup=0.02,
        epochs=3,
        eval_every=10_000,
        length_penalty=1.3,
    )


def finetune() -> Config:
    """For any pretrained model, and by default T5."""
    return Config(
        model="google-t5/t5-small", lr=3e-4, warmup=0.05, epochs=3, max_tokens=4096, group_by_length=True
    )


RECIPE = Recipe(
    {preset.__name__: preset for preset in (base, big, tiny, laptop, quick, finetune)},
    "base",
    EvalConfig,
    PredictConfig,
    PackConfig,
    fine_tuning="finetune",
    on_cpu="quick",
)
