"""Finds the lists of recordings in a folder, and reads one in whichever layout it has."""

import logging
import re
from pathlib import Path

from common.files.splits import SPLIT_NAMES, split_named
from common.runtime.errors import InputError
from common.runtime.waiting import counted
from recipes.tacotron2.formats import bars, libritts, tables, vctk
from recipes.tacotron2.formats.columns import PLAIN_LIST
from recipes.tacotron2.formats.recordings import Recording, from_rows

__all__ = ["Recording", "find_lists", "read_list", "recordings_for_testing"]

log = logging.getLogger(__name__)

_WITHOUT_LISTS = (libritts, vctk)
"""The layouts that have a text file for each recording."""
# These list all recordings, whichever split they are in: LJSpeech's, NeMo's and Common Voice's names.
_MORE_SPLIT_NAMES = {"val": "eval", "all": "metadata|manifest|validated"}


def find_lists(data: Path) -> tuple[Path | None, Path | None]:
    """The training list and the validation list of a folder.

    A file on its own is the training list, and so is the folder of a layout without lists.
    """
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
    if not found and not any(layout.is_layout(data) for layout in _WITHOUT_LISTS):
        raise InputError(f"{data} has no metadata.csv, and no list such as train.txt.\n{PLAIN_LIST}")
    return (found.get("train") or found.get("all"), found.get("val")) if found else (data, None)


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
    """Other formats count only without a plain list to train on, since they are often its source."""
    plain = _named_lists(data, "txt|csv|list", _MORE_SPLIT_NAMES | {"all": "metadata"})
    if plain.keys() & {"train", "all"}:
        return plain
    found = _named_lists(data, "txt|csv|list|tsv|jsonl?|parquet|xlsx", _MORE_SPLIT_NAMES)
    return {split: paths for split, paths in found.items() if split != "all" or "train" not in found}


def _named_lists(data: Path, endings: str, more_names: dict[str, str]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in sorted([*data.glob("[!.~]*"), *data.glob("filelists/[!.~]*")]):
        # Common Voice's validated_sentences.tsv has no recordings.
        if named := re.fullmatch(rf"(?!validated_sentences)(.+)\.({endings})(\.gz)?", path.name.lower()):
            splits = {split_named(word, more_names) for word in re.split(r"[._\s-]", named[1])}
            # In this order, so that metadata_train.csv is the training list.
            if split := next((split for split in (*SPLIT_NAMES, "all") if split in splits), None):
                found.setdefault(split, []).append(path)
    return found


def read_list(path: Path, encoding: str | None = None) -> list[Recording]:
    """Reads a list, a table or a layout's folder, and finds each audio file. None detects the encoding."""
    if layout := next(
        (layout for layout in _WITHOUT_LISTS if path.is_dir() and layout.is_layout(path)), None
    ):
        found = layout.recordings(path, encoding)
    else:
        found = from_rows(
            (tables if tables.is_table(path, encoding) else bars).rows(path, encoding), path.parent
        )
    if not (recordings := list(counted(found, f"finding the recordings of {path.name}"))):
        raise InputError(f"{path} lists no recordings")
    _check_apart(recordings)
    return recordings


def _check_apart(recordings: list[Recording]) -> None:
    """By their names alone, ann/1.wav and bo/1.wav would both be wavs/1.wav."""
    first_of: dict[Path, Recording] = {}
    for entry in recordings:
        first = first_of.setdefault(entry.path, entry)
        if first.written != entry.written and (first.text, first.speaker) != (entry.text, entry.speaker):
            raise InputError(f"{entry.place}: {entry.written} and {first.written} both lead to {entry.path}")
