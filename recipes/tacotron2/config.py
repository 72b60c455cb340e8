"""The Tacotron 2 recipe's settings and presets."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from common.files import SplitRule, Splitting
from common.formats.speech import ListReading
from common.runtime import InputError
from common.settings import (
    Amount,
    Count,
    EvalSettings,
    Fraction,
    Free,
    PredictSettings,
    Recipe,
    Settings,
    changed_default,
    flag,
)
from common.speech import Audio, PhonemeRule, TextMode, Vocoding

T = TypeVar("T")
Positive = Annotated[float, Meta(gt=0, le=1e6)]
_OF_ATTENTION = ("frames_per_step", "guided_attention", "postnet")


def part_of(config: Any, kind: type[T]) -> T:
    """The settings of one base class alone, for a cache's key or a saved model."""
    return kind(**{field.name: getattr(config, field.name) for field in fields(kind)})  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Layout:
    decoder: Literal["attention", "durations"] = "attention"
    """attention is Tacotron 2's, which speaks frame by frame. durations gives each letter its frames, and
    decodes them all at once."""
    encoder_width: Annotated[int, Meta(ge=2, multiple_of=2)] = 512
    """The size of each letter's vector, from the embedding to the encoder's output."""
    decoder_width: Count = 1024
    """The size of each of the decoder's two LSTMs, or of its blocks."""
    dropout: Fraction = 0.5
    """The dropout rate in the encoder and the post-net. The pre-net's is always a half."""
    blocks: Count = 4
    """The depth of the duration model's encoder and of its decoder, or of --postnet text."""

    guide: Literal["diagonal", "alignment"] = "diagonal"
    """What --guided-attention pulls towards: an even pace, or the durations that the model finds in each
    recording. This setting and those below it are the attention decoder's."""
    attention_width: Count = 128
    """The size of the attention's hidden layer."""
    location_filters: Count = 32
    """How many filters look at the earlier attention weights."""
    prenet_width: Count = 256
    """The size of the pre-net's two layers."""
    postnet: Literal["frames", "text"] = "frames"
    """What the final frames are made from: the decoder's rough ones as in the paper, or the attended text."""
    postnet_width: Count = 512
    """The channels of the post-net's convolutions."""
    frames_per_step: Count = 1
    """Frames that each decoder step predicts. More make training faster, and attention easier to learn."""


@dataclass(frozen=True, kw_only=True)
class Config(Vocoding, Layout, Audio, Splitting, ListReading, Settings):
    """Trains on a speech corpus's folder, or on a list or table of paths and texts. A token is a frame."""

    PATHS = ("vocoder",)

    val_list: Free[Path | None] = None
    """The validation recordings. Default: found in --data, or else a twentieth and at most 100 held out."""
    split_rule: SplitRule = changed_default("even", was="per-speaker")
    """How the held-out recordings are drawn. `per-speaker` keeps those of older runs."""
    max_seconds: Positive = 20.0
    """Drop and count longer training recordings."""
    text: TextMode = "english"
    """english spells out numbers and abbreviations. plain takes its alphabet from the data. phonemes has
    espeak-ng pronounce the texts. ipa is for texts that are phonemes already."""
    language: str = "en-us"
    """With --text phonemes: one of the languages that `espeak-ng --voices` lists."""
    phoneme_rule: PhonemeRule = changed_default("clauses", was="pieces")
    """How much of a text espeak-ng gets at a time. `pieces` keeps the phonemes and alphabet of older runs."""
    check_text: bool = changed_default(True, was=False)
    """Refuse transcripts that would be misread: in another language, with letters outside the alphabet, too
    long for their recording, or unlike another row's for the same recording."""
    keep_alphabet: bool = changed_default(True, was=False)
    """With --init-from, also keep the letters that these transcripts lack. Phonemes are kept in any case."""

    mel_loss: Literal["mse", "l1"] = "mse"
    """The attention decoder's error between predicted and true frames."""
    stop_weight: Positive = 8.0
    """The weight in the stop loss of an utterance's one last step, against its many others."""
    guided_attention: Amount = 0.0
    """The weight of a loss on attention that strays from --guide, with which it aligns much sooner."""

    def __post_init__(self) -> None:
        # The same bits need a cut that ignores the hardware, and this recipe's --exact works without a flag.
        if self.exact and not self.micro_batches:
            object.__setattr__(self, "micro_batches", 4)

    def check(self) -> None:
        super().check()
        if not self.lowest_hz < self.highest_hz <= self.sample_rate / 2:
            raise InputError("--highest-hz must lie between --lowest-hz and half of --sample-rate")
        if self.hop > self.fft // 2:
            raise InputError(
                "--hop must be at most half of --fft, or the frames can't be turned back into sound"
            )
        if self.language != Config.language and self.text != "phonemes":
            raise InputError(f"--language is for --text phonemes, and --text is {self.text}")
        if self.asking_flag and self.val_list:
            raise InputError(f"give {self.asking_flag} or --val-list, not both")

    def check_decoder(self) -> None:
        """Not in `check`, which comes before a stored run is found: its preset may have had attention."""
        for name in _OF_ATTENTION if self.decoder == "durations" else ():
            if getattr(self, name) != getattr(Config, name):
                raise InputError(
                    f"{flag(name)} is for the attention decoder, but --decoder is durations. On a CPU, start"
                    " from --preset guided for attention, and from quick or laptop for durations."
                )


@dataclass(frozen=True, kw_only=True)
class Speaking(Vocoding, ListReading):
    check_vocoder: bool = True
    """Refuse a vocoder whose sound is far off the mels that it is given."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Speaking, EvalSettings):
    """Scores a model on a list of recordings, or on a folder's validation list or else metadata.csv."""

    judge: str | None = None
    """Also count the word errors of this Whisper model, such as openai/whisper-base, on the spoken texts."""

    def check(self) -> None:
        super().check()
        if self.vocoder and not self.judge:
            raise InputError("--vocoder needs --judge, since the other scores are taken from the mels")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(Speaking, PredictSettings):
    """Speaks each line of a text file, or row of a table, into a WAV file, in the folder --output."""

    speaker: str | None = None
    """For a model of several voices. A line may also end in |SPEAKER."""
    check_text: bool = True
    """Refuse a text with a letter that the model can't say, instead of leaving that out."""
    pace: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    """How fast a model with durations speaks: 1.2 is a fifth faster than its recordings."""
    teacher_forced: bool = False
    """For fine-tuning a vocoder: --input is a list of recordings, and each is written with the model's mels
    for it, frame for frame."""
    mels: bool = False
    """Also write each spectrogram, as a .npy file of bands by frames."""
    max_seconds: Positive | None = None
    """End a sentence here. Default with attention: at half the slowest pace of the training data."""

    def check(self) -> None:
        super().check()
        if self.teacher_forced and (self.vocoder or self.pace != 1 or self.max_seconds):
            raise InputError(
                "--teacher-forced follows the recordings: it has no --vocoder, --pace or --max-seconds"
            )
        if not self.teacher_forced and (self.path_column or self.include or self.exclude):
            raise InputError("--path-column, --include and --exclude are for --teacher-forced's recordings")


def paper() -> Config:
    """Shen et al.'s (2018) sizes and optimizer, with 28 million parameters."""
    return Config(
        lr=1e-3,
        eps=1e-6,
        weight_decay=1e-6,
        schedule="cosine",
        warmup_steps=500,
        max_steps=150_000,
        global_batch=64,
        group_by_length=True,
        eval_every=1000,
    )


def aligned() -> Config:
    """The paper's encoder and decoder, with what makes `guided` align at once and speak without blur."""
    return replace(
        paper(),
        text="phonemes",
        postnet="text",
        postnet_width=256,
        frames_per_step=3,
        dropout=0.1,
        mel_loss="l1",
        guide="alignment",
        guided_attention=0.3,
        max_steps=50_000,
        metric="distance",
    )


def guided() -> Config:
    """The attention decoder at its best on a CPU: phonemes, a true alignment, and a post-net on the text."""
    return Config(
        text="phonemes",
        encoder_width=128,
        attention_width=32,
        location_filters=16,
        prenet_width=32,
        decoder_width=128,
        postnet="text",
        postnet_width=128,
        frames_per_step=3,
        dropout=0.1,
        mel_loss="l1",
        guide="alignment",
        guided_attention=0.3,
        optimizer="muon",
        momentum=0.95,
        lr=5e-3,
        weight_decay=0.05,
        betas=(0.9, 0.98),
        warmup=0.02,
        max_steps=2000,
        global_batch=12,
        group_by_length=True,
        eval_every=250,
        metric="distance",
    )


def quick() -> Config:
    """The least time to a good voice: phonemes and durations, in a model small enough for a CPU."""
    return Config(
        decoder="durations",
        text="phonemes",
        encoder_width=128,
        decoder_width=128,
        dropout=0.1,
        optimizer="muon",
        momentum=0.95,
        lr=4e-3,
        weight_decay=0.05,
        betas=(0.9, 0.98),
        warmup=0.02,
        max_steps=1200,
        global_batch=12,
        group_by_length=True,
        eval_every=400,
        metric="distance",
    )


def laptop() -> Config:
    """quick's model on letters, so it needs no espeak-ng. Its encoder must also learn to pronounce them."""
    return replace(quick(), text="english", encoder_width=192, dropout=0.2, max_steps=1500, eval_every=500)


def large() -> Config:
    """quick's model at a GPU's size, for a corpus of many hours."""
    return replace(
        quick(),
        encoder_width=256,
        decoder_width=512,
        blocks=8,
        lr=1.5e-3,
        max_steps=50_000,
        global_batch=64,
        eval_every=1000,
    )


RECIPE = Recipe(
    {preset.__name__: preset for preset in (paper, aligned, guided, quick, laptop, large)},
    "paper",
    EvalConfig,
    PredictConfig,
    on_cpu="quick",
)
