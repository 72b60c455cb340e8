"""The language-model recipe's settings and presets."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from common.files import Splitting
from common.formats.documents import DocumentReading
from common.runtime import InputError
from common.settings import (
    Amount,
    Count,
    EvalSettings,
    Free,
    Machine,
    PackSettings,
    PredictToFile,
    Pretrained,
    Recipe,
    Settings,
    Whole,
    by_hardware,
)

Length = Annotated[int, Meta(ge=4)]
SIZES = ("layers", "width", "heads", "vocab_size", "tokenizer")
"""The settings of a model that is trained from scratch."""


@dataclass(frozen=True, kw_only=True)
class Mixing(Splitting, DocumentReading):
    mix: tuple[str, ...] = ()
    """Mix folders or files below --data in these proportions of rows, as in web=3 'books/*.txt=1'."""

    @property
    def shares(self) -> dict[str, float]:
        shares = {}
        for entry in self.mix:
            name, _, number = entry.rpartition("=")
            try:
                share = float(number)
            except ValueError:
                share = math.nan
            if not (name and 0 < share < math.inf) or name in shares:
                raise InputError(f"--mix takes each source once, with a weight, such as web=3; not {entry!r}")
            shares[name] = share
        return shares


@dataclass(frozen=True, kw_only=True)
class Config(Mixing, Settings):
    """Trains a causal language model on text files, a table of documents, or a table of chats."""

    EXACT_COMPILES: ClassVar[bool] = True

    model: Free[str | None] = None
    """A causal model to fine-tune, by its name on the Hugging Face hub or its folder. Default: a new one."""
    max_length: Length | None = None
    """The tokens in a row of text, and the most in a chat. Default: the model's limit, up to 2,048."""
    chat_template: Literal["own", "plain"] = "own"
    """For chats. A model without a template of its own gets the plain one."""
    layers: Count = 4
    """A new model's blocks."""
    width: Count = 128
    """A new model's features for each token."""
    heads: Count = 4
    """A new model's attention heads."""
    vocab_size: Annotated[int, Meta(ge=257)] = 257
    """The most tokens that a new model learns from its data. 257 are the bytes and the end token."""
    tokenizer: Free[str | None] = None
    """Give a new model this tokenizer instead, by name or folder."""

    def check(self) -> None:
        super().check()
        _ = self.shares
        if self.width % (2 * self.heads):
            raise InputError(f"--width {self.width} must be a multiple of twice --heads {self.heads}")
        for_new = {"laptop": laptop, "quick": quick, "gpt2": gpt2}.get(self.preset or "")
        if self.model and for_new and self.lr == for_new().lr:
            raise InputError(
                f"the learning rate of --preset {self.preset} is for a new model, and would wreck"
                f" {self.model}. Leave out --preset, or give --lr."
            )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Pretrained, DocumentReading, EvalSettings):
    """Scores a model on a file, on a folder's validation and test sets, or else on all of that folder."""

    FOR_MODEL: ClassVar = ("chat_template",)

    max_length: Length | None = None
    """As in training. Default: the run's, or with --model that model's limit, up to 2,048."""
    chat_template: Literal["own", "plain"] = "own"
    """With --model, for chats."""
    device_tokens: Free[Count | None] = by_hardware(8192)
    """The most tokens in one forward pass."""


@dataclass(frozen=True, kw_only=True)
class PredictConfig(Pretrained, DocumentReading, PredictToFile):
    """Answers or continues --prompt, or each line of a file, or each prompt or chat of a table."""

    prompt: str | None = None
    """One prompt, instead of --input and --output. What the model writes is printed."""
    input: Path = Path()
    """A file with a prompt on each line, or a table. A chat's last answer is left out, and written anew."""
    output: Path = Path()
    """A .jsonl, .csv or .tsv file."""
    chat_template: Literal["own", "plain", "none"] | None = None
    """none continues a prompt as text. Default: as in training; with --model, its own if it has one."""
    max_new_tokens: Count = 256
    """The most tokens to write for each prompt."""
    temperature: Amount | None = None
    """0 takes the likeliest token, and higher values sample more freely. Default: 0 in a chat, else 0.8."""
    seed: Whole = 0
    """Decides what is sampled."""
    eval_batch: Free[Count] = 16
    """Prompts in a batch."""

    def check(self) -> None:
        if [self.input != Path(), self.output != Path()] != [self.prompt is None] * 2:
            raise InputError("samestep predict takes either --prompt TEXT, or --input FILE and --output FILE")
        super().check() if self.prompt is None else Machine.check(self)


@dataclass(frozen=True, kw_only=True)
class PackConfig(Mixing, PackSettings):
    """Writes the texts or chats as tar shards, with the hold-out made, for an object store."""


def quick() -> Config:
    """0.8 million parameters on bytes, for a few minutes of a CPU."""
    muon = Config(optimizer="muon", lr=4e-3, betas=(0.9, 0.95), momentum=0.95, weight_decay=0.1)
    course = replace(muon, global_batch=32, max_steps=750, schedule="trapezoid", warmup=0.05, eval_every=250)
    return replace(course, max_length=64, log_every=50)


def laptop() -> Config:
    """Smaller and shorter, for the demo."""
    return replace(quick(), layers=2, width=64, vocab_size=512, lr=1e-2, max_steps=300, eval_every=100)


def gpt2() -> Config:
    """GPT-2's size, for 2.6 billion tokens on a node. It is untrained, so its settings are guesses."""
    sized = replace(quick(), layers=12, width=768, heads=12, vocab_size=50_304, max_length=1024)
    return replace(
        sized, lr=2e-3, global_batch=512, max_steps=5000, device_tokens=by_hardware(8192), log_every=10
    )


def finetune() -> Config:
    """Every weight of a pretrained model."""
    usual = Config(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", lr=5e-5, global_batch=16, epochs=2, warmup=0.05
    )
    return replace(usual, device_tokens=by_hardware(2048))


def lora() -> Config:
    """Adapters beside frozen weights, which need a higher learning rate."""
    return replace(finetune(), lora_rank=16, lr=5e-4)


RECIPE = Recipe(
    {"quick": quick, "laptop": laptop, "gpt2": gpt2, "finetune": finetune, "lora": lora},
    "quick",
    EvalConfig,
    PredictConfig,
    PackConfig,
    fine_tuning="finetune",
)
