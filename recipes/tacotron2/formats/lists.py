"""Lists of recordings: LJSpeech's metadata.csv, or lines of path|text and path|text|speaker."""

import logging
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from common.files.header import TITLE_ROWS, column_name
from common.files.lines import delimited_rows
from common.runtime.errors import InputError

log = logging.getLogger(__name__)

_ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff", ".aif")
_PATH_COLUMNS = ("path", "file", "file_name", "filename", "audio", "audio_file", "wav", "wav_filename", "id")
_SPLITS = {
    "train": "train|training",
    "val": "val|valid|validation|dev|eval",
    "test": "test",
    "all": "metadata",
}
_ROLES = {
    "speaker": r"(speaker|spk|spkr|sid|voice|reader)s?(_?(id|name|number))?",
    "normalised": r"(.*_)?(norm|clean).*",
    "text": r"(raw_|original_)?(text|transcript|transcription|sentence)",
}
_HEADER_ADVICE = "Say so in a first line: path|text|speaker, path|speaker|text, or path|text|normalised."


@dataclass(frozen=True)
class Recording:
    path: Path
    text: str
    speaker: str
    place: str
    """The list and the line that name it."""
    written: str
    """The path as the list has it."""


def find_lists(data: Path) -> tuple[Path | None, Path | None]:
    """The training list and the validation list."""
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


def recordings_for_testing(data: Path) -> list[Recording]:
    """Those of a list such as test.txt, which may as well be sentences to speak."""
    recordings = []
    for path in _lists_in(data).get("test", []):
        try:
            recordings += read_list(path)
        except InputError as error:
            log.warning("%s keeps no recording out of training: %s", path, str(error).splitlines()[0])
    return recordings


def _lists_in(data: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in sorted([*data.glob("[!.]*"), *data.glob("filelists/[!.]*")]):
        if named := re.fullmatch(r"(.+)\.(txt|csv|list)(\.gz)?", path.name.lower()):
            words = set(re.split(r"[._\s-]", named[1]))
            if split := next((name for name, forms in _SPLITS.items() if words & set(forms.split("|"))), ""):
                found.setdefault(split, []).append(path)
    return found


def read_list(path: Path) -> list[Recording]:
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in delimited_rows(path, "|"))
    rows = {number: cells for number, cells in stripped if any(cells)}
    header = _take_header(rows)
    if not rows:
        raise InputError(f"{path} lists no recordings")
    roles = _named_roles(header, path) if header else ["path", "text", _third_role(list(rows.values()), path)]
    # LJSpeech's third column is the text with its numbers spelt out, which some rows lack.
    needed = roles[:-1] if roles[-1] == "normalised" and "text" in roles else roles
    recordings, missing = [], []
    for number, cells in rows.items():
        place = f"{path}, line {number}"
        if len(cells) < len(needed) or any(cells[len(roles) :]):
            raise InputError(f"{place}: expected {'|'.join(needed)}, but there are {len(cells) - 1} of |")
        row = dict(zip(roles, cells, strict=False))
        text, speaker = row.get("normalised") or row.get("text"), row.get("speaker", "")
        if not text or ("speaker" in roles and not speaker):
            raise InputError(f"{place}: the {'speaker' if text else 'text'} is empty")
        if audio := _find_audio(path.parent, written := row["path"]):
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
    """Removes it, with any title above it."""
    for number in list(rows)[:TITLE_ROWS]:
        names = "|".join(map(column_name, rows[number])).rstrip("|").split("|")
        has_roles = "text" in map(_role, names)
        if (names[0] in _PATH_COLUMNS and number == min(rows)) or (
            has_roles and set(names) & {*_PATH_COLUMNS}
        ):
            for above in [line for line in rows if line <= number]:
                del rows[above]
            return names
    return []


def _role(name: str) -> str:
    """A column without one keeps its name."""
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
    if not (pairs := [cells[1:3] for cells in rows if len(cells) > 2 and cells[2]]):
        return "normalised"
    # The two forms of one text begin or end alike, at least in some rows.
    if 2 * sum(a[:3].lower() == b[:3].lower() or a[-4:] == b[-4:] for a, b in pairs) >= len(pairs):
        return "normalised"
    has_endings = rows[0][0].lower().endswith(_ENDINGS)
    seconds, thirds = (len(set(column)) for column in zip(*pairs, strict=True))
    words = [sum(len(cell.split()) for cell in column) for column in zip(*pairs, strict=True)]
    if (
        has_endings
        and words[1] <= max(words[0], 2 * len(pairs))
        and thirds <= seconds
        and not all(re.fullmatch(r"\d+[.,]\d+", third) for _, third in pairs)  # Durations.
    ):
        return "speaker"
    if (
        not has_endings
        and thirds == seconds
        and words[1] >= words[0]
        and len(pairs[0][1]) >= len(pairs[0][0])
    ):
        return "normalised"
    raise InputError(
        f"{path}: can't tell which of {pairs[0]} is the text to read, and whether one is a speaker."
        f" {_HEADER_ADVICE}"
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
