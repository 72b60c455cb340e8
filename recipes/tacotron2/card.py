"""All that a saved voice needs beside its weights, and how it reads a text."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from common.runtime.errors import InputError, suggest
from common.runtime.runs import read_typed_record, write_record
from recipes.tacotron2 import english
from recipes.tacotron2.config import Audio, Layout

log = logging.getLogger(__name__)

PAD, END, FIRST_LETTER = 0, 1, 2
LONGEST_TEXT = 2000
_FILE = "voice.json"


def normalised(text: str, mode: str) -> str:
    return " ".join(
        (english.spoken(text) if mode == "english" else unicodedata.normalize("NFC", text.lower())).split()
    )


@dataclass(frozen=True, kw_only=True)
class Card:
    audio: Audio
    layout: Layout
    text: Literal["english", "plain"]
    alphabet: str
    speakers: list[str]
    slowest_pace: float
    """Frames for each character, among the training recordings."""
    mel_loss: Literal["mse", "l1"]
    stop_weight: float

    def encode(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        """Of normalised texts. `places` say where each is written."""
        numbers = {letter: number for number, letter in enumerate(self.alphabet, FIRST_LETTER)}
        unknown: dict[str, list[str]] = {}
        rows = []
        for text, place in zip(texts, places, strict=True):
            if len(text) > LONGEST_TEXT:
                raise InputError(
                    f"{place}: {len(text)} characters, over {LONGEST_TEXT}. Give a sentence a line."
                )
            for letter in sorted(set(text) - numbers.keys()):
                unknown.setdefault(letter, []).append(place)
            known = " ".join("".join(letter if letter in numbers else " " for letter in text).split())
            if not any(map(str.isalnum, known)):
                hint = " For another script than English's, train with --text plain." * (
                    self.text == "english"
                )
                raise InputError(f"{place}: {text!r} has no letter of the model's alphabet.{hint}")
            rows.append([*(numbers[letter] for letter in known if letter in numbers), END])
        for letter, where in unknown.items():
            log.warning(
                "%r is not in the alphabet, and is left out of %d texts: %s", letter, len(where), where[0]
            )
        return rows

    def speaker_number(self, name: str | None, place: str) -> int:
        if not name and len(self.speakers) == 1:
            return 0
        if name not in self.speakers:
            problem = f"the model has no speaker {name!r}" if name else "a speaker must be named"
            choices = suggest(name or "", self.speakers) if any(self.speakers) else "It has one voice."
            raise InputError(f"{place}: {problem}. {choices}")
        return self.speakers.index(name)

    def save(self, folder: Path) -> None:
        write_record(folder / _FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return read_typed_record(folder / _FILE, cls)
