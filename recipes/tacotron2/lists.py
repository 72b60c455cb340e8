"""Lists of recordings: LJSpeech's metadata.csv, or lines of path|text and path|text|speaker."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from common.errors import InputError
from common.files.header import column_name
from common.files.lines import read_lines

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
    """Quotes are part of the text, as in LJSpeech."""
    rows = [
        (number, line.split("|")) for number, line in enumerate(read_lines(path), 1) if line.strip(" |\t")
    ]
    header = []
    if rows and column_name(rows[0][1][0]) in _PATH_COLUMNS:
        header = [column_name(name) for name in rows.pop(0)[1]]
    if not rows:
        raise InputError(f"{path} lists no recordings")
    width, first = len(rows[0][1]), rows[0][1][0].strip()
    # After an id, LJSpeech's third column is the text with its numbers spelt out.
    has_speakers = "speaker" in header[-1] if header else first.lower().endswith(_ENDINGS)
    recordings, missing = [], []
    for number, cells in rows:
        place, (name, *rest) = f"{path}, line {number}", [cell.strip() for cell in cells]
        if len(cells) not in (2, 3) or (has_speakers and len(cells) != width):
            expected = "path|text" + "|speaker" * (width == 3 and has_speakers)
            raise InputError(f"{place}: expected {expected}, but there are {len(cells) - 1} of |")
        text, speaker = (rest[0], "".join(rest[1:])) if has_speakers else (rest[-1] or rest[0], "")
        if not text or (has_speakers and width == 3 and not speaker):
            raise InputError(f"{place}: the {'speaker' if text else 'text'} is empty")
        if audio := _find_audio(path.parent, name):
            recordings.append(Recording(audio, text, unicodedata.normalize("NFC", speaker), place))
        else:
            missing.append(f"{place}: there is no recording {name!r} beside the list or in wavs/")
    if missing:
        raise InputError("\n".join([*missing[:10], f"Missing recordings: {len(missing)}."]))
    if not has_speakers and width == 3 and len(rows) > 3 and all(" " not in row.text for row in recordings):
        _refuse_names_as_texts(rows, path)
    return recordings


def _refuse_names_as_texts(rows: list[tuple[int, list[str]]], path: Path) -> None:
    if any(len(cells[1].split()) > 1 for _, cells in rows):
        raise InputError(
            f"{path}: after an id, the third column is the text to read, but these look like speakers."
            " Write the files with their ending, or add the header path|text|speaker."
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
