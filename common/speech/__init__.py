"""What any speech recipe needs: sound and mels, text and phonemes, corpora, vocoders and a judge.

This file has only the settings, so that a recipe's config.py can import it without torch.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from common.settings import Amount, Count, Free

TextMode = Literal["english", "plain", "phonemes", "ipa"]
PhonemeRule = Literal["clauses", "pieces"]


@dataclass(frozen=True, kw_only=True)
class Audio:
    sample_rate: Annotated[int, Meta(ge=4000, le=192_000)] = 22_050
    """Recordings are resampled to this."""
    fft: Annotated[int, Meta(ge=64, le=16_384, multiple_of=2)] = 1024
    """Samples in a frame's window."""
    hop: Count = 256
    """Samples from one frame to the next."""
    bands: Count = 80
    """Mel bands in a frame."""
    lowest_hz: Amount = 0.0
    """The bottom of the lowest mel band."""
    highest_hz: Annotated[float, Meta(gt=0, le=1e6)] = 8000.0
    """The top of the highest mel band."""
    trim_db: Amount = 40.0
    """Cut off the start and end that are this much quieter than the loudest frame. 0 keeps them."""

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop


@dataclass(frozen=True, kw_only=True)
class Vocoding:
    vocoder: Free[str | None] = None
    """What turns mels into sound: a HiFi-GAN generator's file with config.json beside it, or one of
    transformers' HiFi-GANs by name or folder. It must be trained on the same mels. Default: Griffin-Lim."""
    vocoder_log: Free[Literal["e", "10"]] = "e"
    """The base of the logarithms that the vocoder was trained on."""


@dataclass(frozen=True, kw_only=True)
class Listening:
    whisper: str = "openai/whisper-base"
    """A Whisper model's name on the Hugging Face hub, or its folder. Larger ones mishear less."""
    language: str | None = None
    """The language that is spoken, such as de. Default: the one that Whisper hears in the longest clips."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute. auto is CUDA where there is a GPU."""

    def check(self) -> None:
        """Commands call this. No two of these settings can conflict."""
