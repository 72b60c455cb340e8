"""Lists of recordings: LJSpeech's metadata.csv, or lines of path|text and path|text|speaker."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from common.errors import InputError
from common.files.header import column_name
from common.files.lines import delimited_rows

_ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff", ".aif")
_PATH_COLUMNS = ("id", "path", "file", "file_name", "filename", "audio", "audio_file", "wav", "wav_filename")
_SPLITS = {"train": "train|training", "val": "val|valid|validation|dev|eval", "all": "metadata"}


@dataclass(frozen=True)
class Recording:
    path: Path
    text: str
    speaker: str
    place: str
    """The list and the line that name it."""


def find_lists(data: Path) -> tuple[Path | None, Path | None]:
    """The training list and the validation list."""
    if data.is_file():
        return data, None
    if not data.is_dir():
        raise InputError(f"{data} does not exist")
    found: dict[str, Path] = {}
    for path in sorted([*data.glob("[!.]*"), *data.glob("filelists/[!.]*")]):
        if named := re.fullmatch(r"(.+)\.(txt|csv|list)(\.gz)?", path.name.lower()):
            words = re.split(r"[._\s-]", named[1])
            split = next(
                (name for name, forms in _SPLITS.items() if set(forms.split("|")) & set(words)), None
            )
            if split and found.setdefault(split, path) != path:
                raise InputError(f"{found[split]} or {path.name}? Give the list as --data, and --val-list.")
    if not found:
        raise InputError(f"{data} has no metadata.csv, and no list such as train.txt")
    return found.get("train") or found.get("all"), found.get("val")


def read_list(path: Path) -> list[Recording]:
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in delimited_rows(path, "|"))
    rows = {number: cells if any(cells[3:]) else cells[:3] for number, cells in stripped if any(cells)}
    has_header = bool(rows) and column_name(rows[min(rows)][0]) in _PATH_COLUMNS
    header = [column_name(name) for name in rows.pop(min(rows))] if has_header else []
    if not rows:
        raise InputError(f"{path} lists no recordings")
    speaker_at = _speaker_column(header, list(rows.values()), path)
    recordings, missing = [], []
    for number, cells in rows.items():
        place = f"{path}, line {number}"
        if len(cells) not in ((3,) if speaker_at else (2, 3)):
            expected = "path|text" + "|speaker" * bool(speaker_at)
            raise InputError(f"{place}: expected {expected}, but there are {len(cells) - 1} of |")
        speaker = unicodedata.normalize("NFC", cells.pop(speaker_at)) if speaker_at else ""
        # LJSpeech's third column is the text with its numbers spelt out.
        if not (text := cells[-1] or cells[1]) or (speaker_at and not speaker):
            raise InputError(f"{place}: the {'speaker' if text else 'text'} is empty")
        if audio := _find_audio(path.parent, cells[0]):
            recordings.append(Recording(audio, text, speaker, place))
        else:
            missing.append(f"{place}: there is no recording {cells[0]!r} beside the list or in wavs/")
    if missing:
        raise InputError("\n".join([*missing[:10], f"Missing recordings: {len(missing)}."]))
    return recordings


def _speaker_column(header: list[str], rows: list[list[str]], path: Path) -> int | None:
    if header:
        return next((place for place, name in enumerate(header[:3]) if "speaker" in name), None)
    if not (pairs := [cells[1:] for cells in rows if len(cells) == 3 and cells[2]]):
        return None
    # The two forms of one text begin or end alike, at least in some rows.
    if 2 * sum(a[:3].lower() == b[:3].lower() or a[-4:] == b[-4:] for a, b in pairs) >= len(pairs):
        return None
    has_endings = rows[0][0].lower().endswith(_ENDINGS)
    seconds, thirds = (len(set(column)) for column in zip(*pairs, strict=True))
    words = [sum(len(cell.split()) for cell in column) for column in zip(*pairs, strict=True)]
    if (
        has_endings
        and words[1] <= max(words[0], 2 * len(pairs))
        and (thirds < len(pairs) or thirds <= max(seconds, 9))
    ):
        return 2
    if (
        not has_endings
        and thirds == seconds
        and words[1] >= words[0]
        and len(pairs[0][1]) >= len(pairs[0][0])
    ):
        return None
    raise InputError(
        f"{path}: can't tell which of {pairs[0]} is the text to read, and whether one is a speaker."
        " Say so in a first line: path|text|speaker, path|speaker|text, or path|text|normalised."
    )


def _find_audio(folder: Path, name: str) -> Path | None:
    """Lists are often written on another machine, so the file's name alone will do in wavs/."""
    given = Path(name.replace("\\", "/"))
    if not given.name or len(name.encode()) > 4000 or max(len(part.encode()) for part in given.parts) > 240:
        return None
    bases = (folder, folder.absolute().parent)
    places = [folder / given, folder / "wavs" / given, bases[1] / given, given]
    places += [base / "wavs" / given.name for base in bases]
    endings = [""] if given.suffix.lower() in _ENDINGS else [".wav", ".flac", ""]
    spellings = (f"{place}{ending}" for place in places for ending in endings)
    paths = (Path(unicodedata.normalize(form, text)) for text in spellings for form in ("NFC", "NFD"))
    return next((path for path in paths if path.is_file()), None)
