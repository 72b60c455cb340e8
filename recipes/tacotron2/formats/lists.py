"""Lists of recordings: LJSpeech's metadata.csv, or lines of path|text and path|text|speaker."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.files.header import column_name, header_index
from common.files.lines import delimited_rows
from common.files.splits import SPLIT_NAMES, split_named
from common.runtime.errors import InputError

log = logging.getLogger(__name__)

_ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff", ".aif")
_PATH_COLUMNS = ("path", "file", "file_name", "filename", "audio", "audio_file", "wav", "wav_filename", "id")
# LJSpeech's metadata.csv lists all recordings, whichever split they are in.
_MORE_SPLIT_NAMES = {"val": "eval", "all": "metadata"}
# What a column holds, by its name in a header.
_ROLES = {
    "speaker": r"(speaker|spk|spkr|sid|voice|reader)s?(_?(id|name|number))?",
    "normalised": r"(.*_)?(norm|clean).*",
    "text": r"(raw_|original_)?(text|transcript|transcription|sentence)",
}
_HEADER_ADVICE = "Say so in a first line: path|text|speaker, path|speaker|text, or path|text|normalised."


@dataclass(frozen=True)
class Recording:
    """One row of a list: an audio file that exists, its transcript, and its speaker if it names one."""

    path: Path
    text: str
    speaker: str
    place: str
    """The list and the line that name it."""
    written: str
    """The path as the list has it."""


def find_lists(data: Path) -> tuple[Path | None, Path | None]:
    """The training list and the validation list of a folder. A file on its own is the training list."""
    if data.is_file():
        return data, None
    if not data.is_dir():
        raise InputError(f"{data} does not exist")
    found: dict[str, Path] = {}
    for split, (path, *others) in _lists_in(data).items():
        if split != "test":
            if others:
                raise InputError(f"{path} or {others[0].name}? Give the list as --data, and --val-list.")
            found[split] = path
    if not found:
        raise InputError(f"{data} has no metadata.csv, and no list such as train.txt")
    return found.get("train") or found.get("all"), found.get("val")


def recordings_for_testing(data: Path, encoding: str | None = None) -> list[Recording]:
    """The recordings of a list such as test.txt, which training must leave out.

    Such a file may as well hold sentences to speak, so one that isn't a list only gets a warning.
    """
    recordings = []
    for path in _lists_in(data).get("test", []):
        try:
            recordings += read_list(path, encoding)
        except InputError as error:
            log.warning("%s keeps no recording out of training: %s", path, str(error).splitlines()[0])
    return recordings


def _lists_in(data: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in sorted([*data.glob("[!.]*"), *data.glob("filelists/[!.]*")]):
        if named := re.fullmatch(r"(.+)\.(txt|csv|list)(\.gz)?", path.name.lower()):
            splits = {split_named(word, _MORE_SPLIT_NAMES) for word in re.split(r"[._\s-]", named[1])}
            # In this order, so that metadata_train.csv is the training list.
            if split := next((split for split in (*SPLIT_NAMES, "all") if split in splits), None):
                found.setdefault(split, []).append(path)
    return found


def read_list(path: Path, encoding: str | None = None) -> list[Recording]:
    """Reads a list with or without a header, and finds each row's audio file. None detects the encoding."""
    rows = {}
    for number, written_cells in delimited_rows(path, "|", encoding):
        cells = [cell.strip() for cell in written_cells]
        if any(cells):
            rows[number] = cells
    header = _take_header(rows)
    if not rows:
        raise InputError(f"{path} lists no recordings")
    if header:
        roles = _named_roles(header, path)
    else:
        third_role = _third_role(list(rows.values()), path)
        roles = ["path", "text", third_role]
    # LJSpeech's third column is the text with its numbers spelt out, which some rows lack.
    needed = roles[:-1] if roles[-1] == "normalised" and "text" in roles else roles
    recordings, missing = [], []
    for number, cells in rows.items():
        place = f"{path}, line {number}"
        if len(cells) < len(needed) or any(cells[len(roles) :]):
            raise InputError(f"{place}: expected {'|'.join(needed)}, but there are {len(cells) - 1} of |")
        row = dict(zip(roles, cells, strict=False))
        text = row.get("normalised") or row.get("text")
        speaker = row.get("speaker", "")
        if not text or ("speaker" in roles and not speaker):
            raise InputError(f"{place}: the {'speaker' if text else 'text'} is empty")
        written = row["path"]
        if audio := _find_audio(path.parent, written):
            recordings.append(Recording(audio, text, unicodedata.normalize("NFC", speaker), place, written))
        else:
            missing.append(f"{place}: there is no recording {written!r} beside the list or in wavs/")
    if missing:
        raise InputError("\n".join([*missing[:10], f"Missing recordings: {len(missing)}."]))
    _check_apart(recordings)
    return recordings


def _check_apart(recordings: list[Recording]) -> None:
    """By their names alone, ann/1.wav and bo/1.wav would both be wavs/1.wav."""
    first_of: dict[Path, Recording] = {}
    for entry in recordings:
        first = first_of.setdefault(entry.path, entry)
        if first.written != entry.written and (first.text, first.speaker) != (entry.text, entry.speaker):
            raise InputError(f"{entry.place}: {entry.written} and {first.written} both lead to {entry.path}")


def _take_header(rows: dict[int, list[str]]) -> list[str]:
    """Removes the header from `rows`, with any title above it, and returns its names. Empty without one."""
    numbers = list(rows)
    index = header_index(list(rows.values()), _is_header)
    if index is None:
        return []
    names = _column_names(rows[numbers[index]])
    for number in numbers[: index + 1]:
        del rows[number]
    return names


def _is_header(index: int, cells: Sequence[str]) -> bool:
    names = _column_names(cells)
    if index == 0 and names[0] in _PATH_COLUMNS:
        return True
    # Further down, one familiar word is too little.
    return "text" in map(_role, names) and any(name in _PATH_COLUMNS for name in names)


def _column_names(cells: Sequence[str]) -> list[str]:
    """Without the empty columns that a spreadsheet leaves on the right."""
    return "|".join(map(column_name, cells)).rstrip("|").split("|")


def _role(name: str) -> str:
    """What a column of this name holds. An unknown column keeps its name."""
    return next((role for role, form in _ROLES.items() if re.fullmatch(form, name)), name)


def _named_roles(header: list[str], path: Path) -> list[str]:
    roles = list(map(_role, header))
    roles[header.index(next(name for name in _PATH_COLUMNS if name in header))] = "path"
    if len(roles) == 2 and roles[1] not in (*_ROLES, "path"):
        roles[1] = "text"
    if not {"text", "normalised"} & set(roles) or any(roles.count(role) > 1 for role in _ROLES):
        raise InputError(f"{path}: can't tell the columns of {header} apart. {_HEADER_ADVICE}")
    if unused := [role for role in roles if role not in (*_ROLES, "path")]:
        log.warning("%s: columns that are not text or speaker, and not used: %s", path, ", ".join(unused))
    return roles


def _third_role(rows: list[list[str]], path: Path) -> str:
    """Without a header, whether the third column is the "speaker" or the "normalised" text."""
    if not (pairs := [cells[1:3] for cells in rows if len(cells) > 2 and cells[2]]):
        return "normalised"
    # The two forms of one text begin or end alike, at least in some rows.
    if 2 * sum(a[:3].lower() == b[:3].lower() or a[-4:] == b[-4:] for a, b in pairs) >= len(pairs):
        return "normalised"
    seconds, thirds = zip(*pairs, strict=True)
    second_words = sum(len(cell.split()) for cell in seconds)
    third_words = sum(len(cell.split()) for cell in thirds)
    # Lists with speakers give file names, where LJSpeech's layout gives bare ids.
    if rows[0][0].lower().endswith(_ENDINGS):
        are_short = third_words <= max(second_words, 2 * len(pairs))
        are_durations = all(re.fullmatch(r"\d+[.,]\d+", cell) for cell in thirds)
        if are_short and len(set(thirds)) <= len(set(seconds)) and not are_durations:
            return "speaker"
    else:
        # Spelling out numbers makes a text longer.
        are_longer = third_words >= second_words and len(thirds[0]) >= len(seconds[0])
        if are_longer and len(set(thirds)) == len(set(seconds)):
            return "normalised"
    raise InputError(
        f"{path}: can't tell which of {pairs[0]} is the text to read, and whether one is a speaker."
        f" {_HEADER_ADVICE}"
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
    endings = [""] if given.suffix.lower() in _ENDINGS else [".wav", ".flac", ""]
    spellings = (f"{place}{ending}" for place in places for ending in endings)
    # macOS stores an accent as a character of its own.
    paths = (Path(unicodedata.normalize(form, text)) for text in spellings for form in ("NFC", "NFD"))
    return next((path for path in paths if path.is_file()), None)
