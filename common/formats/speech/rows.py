"""The plain row of a speech corpus, the flags by which it is read, and how its sound is found."""

import math
import os
import unicodedata
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from common import files

PLAIN_LIST = "Any data can be a train.txt like this:\n  path|text|speaker\n  wavs/1.wav|Good morning.|ann"
ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff", ".aif")
UNPACKED = ".sound"


@dataclass(frozen=True, kw_only=True)
class ListReading(files.Reading):
    path_column: str | None = None
    """The list's column with the recordings, by name or by number from 1."""
    text_column: str | None = None
    """The column with the transcripts. Default: the normalised one, where there are two."""
    speaker_column: str | None = None
    """The column with the speakers."""


class Recording(NamedTuple):
    """An audio file or a part of one, with its transcript, and its speaker if it has one."""

    place: str
    """The list and the line that name it."""
    written: str
    """The path as the list has it."""
    text: str
    speaker: str
    offset: float = 0.0
    seconds: float | None = None
    """The length of a part. None goes on to the file's end."""
    path: str = ""
    """Where the file was found."""

    @property
    def name(self) -> str:
        name = self.written if self.path.endswith(UNPACKED) else Path(self.path).name
        return f"{name} at {self.offset:g} s" if self.offset else name


def find_sound(folder: Path, name: str) -> str:
    """Empty if there is none. Lists are often written elsewhere, so a file's name alone will do in wavs/."""
    given, here = name.replace("\\", "/"), folder.absolute()
    above, bare = here.parent, given.rpartition("/")[2]
    # Two folders up is a Kaldi recipe's. Piper has wav/, and Common Voice has clips/.
    tops = [here, f"{here}/wavs", above, Path.cwd(), above.parent, f"{here}/wav", f"{here}/clips"]
    places = [given] if given.startswith("/") else [f"{top}/{given}" for top in tops]
    places += [f"{here}/wavs/{bare}", f"{above}/wavs/{bare}"]
    endings = [""] if bare.lower().endswith(ENDINGS) else [*ENDINGS, ""]
    # macOS stores an accent as a character of its own.
    tried = (f"{place}{ending}" for ending, place in product(endings, places))
    paths = (unicodedata.normalize(form, path) for path in tried for form in ("NFC", "NFD"))
    return next(filter(os.path.isfile, paths), "") if bare else ""


def seconds_in(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
