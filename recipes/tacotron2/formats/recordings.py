"""The plain rows that every layout gives: a recording that exists, its text and its speaker."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from common.files.text import read_text
from common.runtime.errors import InputError

log = logging.getLogger(__name__)

ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff", ".aif")

Listed = tuple[str, dict[str, str]]
"""A row's place for messages, and its cells by their roles."""


@dataclass(frozen=True, slots=True)
class Recording:
    """One row of a list: an audio file that exists, its transcript, and its speaker if it names one."""

    path: Path
    text: str
    speaker: str
    place: str
    """The list and the line that name it."""
    written: str
    """The path as the list has it."""


def from_rows(rows: Iterable[Listed], folder: Path) -> Iterator[Recording]:
    """Finds each row's audio file, from the list's `folder`."""
    missing = []
    for place, row in rows:
        text, speaker, written = row.get("normalised") or row.get("text"), row.get("speaker", ""), row["path"]
        if not text or ("speaker" in row and not speaker):
            raise InputError(f"{place}: the {'speaker' if text else 'text'} is empty")
        if audio := _find_audio(folder, written):
            yield Recording(audio, text, unicodedata.normalize("NFC", speaker), place, written)
        else:
            missing.append(f"{place}: there is no recording {written!r} beside the list or in wavs/")
    if missing:
        raise InputError("\n".join([*missing[:10], f"Missing recordings: {len(missing)}."]))


def from_text_files(
    files: Iterable[tuple[Path, Path, str]], root: Path, encoding: str | None
) -> Iterator[Recording]:
    """Of each recording's text file, audio file and speaker. Published corpora lack a few of their files."""
    lacking = []
    for text_file, audio, speaker in files:
        if audio.is_file() and (text := " ".join(read_text(text_file, encoding).split())):
            yield Recording(audio, text, speaker, str(text_file), str(audio.relative_to(root)))
        else:
            lacking.append(text_file)
    if lacking:
        log.warning(
            "left out %d texts that are empty or have no recording, such as %s", len(lacking), lacking[0]
        )


def _find_audio(folder: Path, name: str) -> Path | None:
    """Lists are often written on another machine, so the file's name alone will do in wavs/."""
    given = Path(name.replace("\\", "/"))
    # A name that is too long for the file system would raise an error instead of being absent.
    if not given.name or len(name.encode()) > 4000 or max(len(part.encode()) for part in given.parts) > 240:
        return None
    above = folder.absolute().parent
    places = [folder / given, folder / "wavs" / given, above / given, given]
    places += [folder / "wavs" / given.name, above / "wavs" / given.name]
    has_ending = given.suffix.lower() in ENDINGS
    spellings = [
        f"{place}{end}" for place in places for end in ([""] if has_ending else [".wav", ".flac", ""])
    ]
    # Then Piper's and Common Voice's folders, and the rarer endings.
    places = [folder / "wav" / given, folder / "clips" / given, *places]
    rarer = (f"{place}{end}" for place in places for end in ([""] if has_ending else ENDINGS))
    # macOS stores an accent as a character of its own.
    paths = (
        spelt
        for text in chain(spellings, rarer)
        for spelt in dict.fromkeys(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    )
    return next(map(Path, filter(os.path.isfile, paths)), None)
