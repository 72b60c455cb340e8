"""Finds the sets of a corpus in any layout, reads them, and keeps scored recordings out of training."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from common import files
from common.files import Splits, account, read_lines, split_in, table_format
from common.formats.speech.folders import (
    folders_in,
    from_kaldi,
    from_pairs,
    from_published,
    is_held,
    is_published,
    sound_beside,
)
from common.formats.speech.lists import from_list, sounds_named_in
from common.formats.speech.rows import ENDINGS, PLAIN_LIST, UNPACKED, ListReading, Recording, find_sound
from common.runtime import InputError

# LJSpeech's, NeMo's and Common Voice's names for a list of all recordings, whichever split they are in.
_WHOLE = r"(.*[-_. ])?(metadata|manifest)([-_. ].*)?|validated(\.tsv)?"


def find_corpus(data: Path, options: ListReading) -> Splits:
    """The lists of a folder. A layout that has none is its own training list."""
    names = [path.name.lower() for path in _lists_in(data, options)]
    has_list = any(split_in(name) == "train" or re.fullmatch(_WHOLE, name) for name in names)
    if not has_list and is_published(data):
        files.check_patterns(data, options)
        return Splits(data, {"train": [data]})
    splits = files.find_splits(data, options, partial(_is_list, data), _WHOLE)
    lists = chain(*splits.train.values(), splits.others)
    if has_list or not data.is_dir() or any(_has_columns(path, options) for path in lists):
        return splits
    if not any(sound_beside(path) for folder in folders_in(data) for path in folder.iterdir()):
        return splits
    splits = Splits(data, {"train": [data]})
    for folder in filter(is_held, sorted(data.glob("[!.]*/"))):
        if replace(options, include=()).takes(folder.name):
            (splits.val if split_in(folder.name) == "val" else splits.test)[folder.name] = [folder]
    return splits


def read_recordings(paths: Sequence[Path], options: ListReading, cache: Path | None) -> Iterator[Recording]:
    """Streams one set of `find_corpus`. Sound that lies inside a table is unpacked into the `cache`."""
    if (first := paths[0]).name == "wav.scp":
        listed = from_kaldi(first.parent, options)
    elif first.is_dir():
        listed = (from_published if is_published(first) else from_pairs)(first, options)
    else:
        listed = from_list(paths, options, cache)
    with account.LeftOut(first.name, options.skip_bad_rows) as left_out:
        for each in listed:
            if not each.text:
                left_out.bad_row(each.place, "the text is missing")
            elif not (0 <= each.offset < 1e9 and (each.seconds is None or 0 < each.seconds < 1e9)):
                left_out.bad_row(each.place, "its start and length are not given in seconds")
            elif path := each.path or find_sound(first.parent, each.written):
                yield each._replace(path=path, speaker=unicodedata.normalize("NFC", each.speaker))
            else:
                left_out.bad_row(each.place, "no such file beside the list or in wavs/", repr(each.written))


def training_recordings(
    splits: Splits, val: Sequence[Path], options: ListReading, cache: Path | None
) -> Iterator[Recording]:
    """Those of the training list that no validation or test list names. Counts all the others."""
    train, held = splits.only("train", PLAIN_LIST), _held_parts(splits, val, options, cache)
    # Hashes take less memory than paths.
    named, folders = {hash(sound) for sound, _ in held}, set[Path]()
    with account.LeftOut(train[0].name) as left_out:
        for each in read_recordings(train, options, cache):
            named.add(hash(sound := _identity(each.path)))
            folders.add(Path(each.path).parent)
            # A list such as metadata.csv names every recording, those of the other lists among them.
            if (sound, each.offset) in held or (sound, None) in held:
                left_out.add("in a validation or test list", each.name)
            else:
                yield each
        for folder in sorted({folder.resolve() for folder in chain(folders, folders_in(splits.data))}):
            for name in sorted(path.name for path in folder.glob("[!.]*") if path.suffix.lower() in ENDINGS):
                if hash(_identity(f"{folder}/{name}")) not in named:
                    left_out.add("in no row that is used", name, unit="sound file")


def _held_parts(
    splits: Splits, val: Sequence[Path], options: ListReading, cache: Path | None
) -> set[tuple[str, float | None]]:
    """What the validation and test lists name: a file and its part's offset, or None for all its parts."""
    data, held = splits.data, set[tuple[str, float | None]]()
    lists = [*val, *chain(*splits.val.values(), *splits.test.values())]
    if data.is_dir() or split_in(data.name) not in ("val", "test"):
        beside = _lists_in(data if data.is_dir() else data.parent, options)
        lists += [path for path in beside if split_in(path.name) in ("val", "test")]
    for path in dict.fromkeys(lists):
        try:
            listed = read_recordings([path], replace(options, skip_bad_rows=False), cache)
            held |= {(_identity(each.path), each.offset) for each in listed}
        except InputError:  # It may be faulty, or have only names, or only sentences to speak.
            if path.is_dir():
                raise
            named = set(filter(None, sounds_named_in(path, options)))
            account.note(f"{path.name} is no whole list; the recordings that it names: {len(named)}")
            held |= {(_identity(sound), None) for sound in named}
    for first, *_ in splits.test.values():
        if first not in val:
            account.note(f"{first.relative_to(data)}: kept for testing; `samestep eval` scores it as --data")
    return held


def _identity(sound: str) -> str:
    return Path(sound).name if sound.endswith(UNPACKED) else os.path.realpath(sound)


def _is_list(data: Path, path: Path) -> bool:
    """Text files in other folders than these two are single transcripts, or notes."""
    if path.name.endswith(ENDINGS):  # There are many of these, so spare them the slower tests.
        return False
    is_text = path.parent in (data, data / "filelists") and re.search(r"(?i)\.(txt|list)(\.gz)?$", path.name)
    # A train.txt may list the parts of a train.wav.
    if is_text and sound_beside(path) and not (path.stem.isalpha() and split_in(path.stem)):
        return False
    return bool(is_text or table_format(path) or path.name == "wav.scp")


def _has_columns(path: Path, options: ListReading) -> bool:
    """Tells a list from notes such as README.txt."""
    if table_format(path) or path.name == "wav.scp":
        return True
    return any("|" in line or "\t" in line for line in islice(read_lines(path, options.encoding), 3))


def _lists_in(folder: Path, options: ListReading) -> list[Path]:
    paths = chain(folder.glob("[!.~]*"), folder.glob("filelists/[!.~]*"))
    lists = sorted(path for path in paths if _is_list(folder, path) and path.is_file())
    return [path for path in lists if options.takes(path.relative_to(folder).as_posix())]
