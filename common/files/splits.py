"""The one finder of splits: a file belongs to the split that a word of its name says."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from common.files import account
from common.files.options import Reading, Splitting, matches
from common.files.tables import table_format
from common.files.text import unpacked_name
from common.runtime.errors import InputError

Sets = dict[str, list[Path]]
"""Each set's shards in order, by the set's name."""

# With the names of WMT, IWSLT, FLORES and CoNLL-2003: newsdev2016, generaltest2022, tst2013, devtest, testa.
_WORDS = {
    "train": "train(ing|set)?",
    "val": "val|valid|validation|(news(discuss)?)?dev|testa",
    "test": "(news(discuss)?|general|wmt|dev)?te?st(set|ing)?|testb",
}
_UNREAD_ENDINGS = (".txt", ".xls", ".ods", ".numbers", ".arrow", ".feather", ".pkl", ".xml")
_SHARD = re.compile(r"[-_.](\d+)-of-(\d+)[^.]*|[-_.]0\d{2,}$")


def split_in(name: str) -> str | None:
    """The one split that a name's words stand for, as in trainLabels.csv: "train", "val", "test" or None."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    splits = {split for split, form in _WORDS.items() for word in words if re.fullmatch(form, word)}
    if not splits and "eval" in words and "sem" not in words:  # SemEval is a workshop.
        return "val"
    return splits.pop() if len(splits) == 1 else None


@dataclass(frozen=True)
class Splits:
    """The files of a data set. A split may have several sets, as MNLI's validation has."""

    data: Path
    train: Sets = field(default_factory=dict)
    val: Sets = field(default_factory=dict)
    test: Sets = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)
    """The files of the right kind that name no split."""

    def only(self, split: str, advice: str = "") -> list[Path]:
        """The shards of a split's one set. `advice` ends the message if it has none."""
        sets: Sets = getattr(self, split)
        if len(sets) > 1:
            names = ", ".join(shards[0].name for shards in sets.values())
            raise InputError(f"{self.data} has several {split} sets: {names}. Leave some out with --exclude.")
        if not sets:
            raise self.lacks(split, advice)
        return next(iter(sets.values()))

    def lacks(self, wanted: str, advice: str = "") -> InputError:
        """The error for a folder without the `wanted` split, which says what it has instead."""
        scored = (shards[0] for sets in (self.train, self.val, self.test) for shards in sets.values())
        if files := [*self.others, *scored]:
            return InputError(
                f"{self.data} has no {wanted} file among {', '.join(path.name for path in files[:8])}."
                f" To use one file, name it: --data {shlex.quote(str(files[0]))}"
            )
        inside = ", ".join(sorted(path.name for path in self.data.glob("[!.]*"))[:12]) or "nothing"
        return InputError(
            f"{self.data} has no {wanted} file that can be read. It holds {inside}.\n{advice}".strip()
        )

    def holds_out(self, options: Splitting) -> bool:
        """Whether to validate on training rows: if a flag asks, or where there is no other set to score."""
        if (flag := options.asking_flag) and self.val:
            name = next(iter(self.val.values()))[0].name
            raise InputError(f"{flag} is for data without a validation set, but {self.data} has {name}")
        return bool(flag) or not (self.val or self.test or options.split_rule == "none")


def find_splits(
    data: Path, options: Reading, accept: Callable[[Path], object] = table_format, whole: str = ""
) -> Splits:
    """Sorts a folder's files into splits.

    A file on its own is the training data, and so is a folder's only one.
    Files one folder down count if none at the top names a split, or if their folder names a further one.

    Args:
        data: The file or folder.
        options: The user's flags, for --include and --exclude.
        accept: Whether a file is of a kind that the recipe reads.
        whole: A regular expression for the name, without its ending, of a list of all rows, such as
            LJSpeech's metadata. It is the training data where no file is named so.
    """
    if not (data := Path(data)).exists():
        raise InputError(f"{data} does not exist")
    if not data.is_dir():
        return Splits(data, {_set_name(data): [data]})
    check_patterns(data, options)
    splits = Splits(data)
    with account.LeftOut(data.name) as left_out:
        files = _candidates(data, options, accept, left_out)
        if "train" not in files.values():
            unnamed = [path for path, split in files.items() if not split and path.parent == data]
            is_alone = not any(files.values()) and len(set(map(_set_name, unnamed))) == 1
            files |= {path: "train" for path in unnamed if is_alone or re.fullmatch(whole, _set_name(path))}
        for path, split in files.items():
            if split:
                is_part = path.parent != data and not split_in(path.name)
                name = path.parent.name.lower() if is_part else _set_name(path)
                getattr(splits, split).setdefault(name, []).append(path)
            else:
                splits.others.append(path)
                left_out.add("not named for one split", str(path.relative_to(data)), unit="file")
        for path in sorted(data.glob("[!.~]*")) if splits.train else ():
            if path.suffix in _UNREAD_ENDINGS and split_in(path.name) and not accept(path):
                left_out.add("not of a kind that is read here", path.name, unit="file", warn=True)
    for shards in (shards for split in _WORDS for shards in getattr(splits, split).values()):
        _check_shards(shards, data, options)
    return splits


def _candidates(
    data: Path, options: Reading, accept: Callable[[Path], object], left_out: account.LeftOut
) -> dict[Path, str | None]:
    """The files of the right kind, each with the split that it or its folder names."""
    files: dict[Path, str | None] = {}

    def add(folder: Path) -> None:
        for path in sorted(path for path in folder.glob("[!.~]*") if accept(path) and path.is_file()):
            if not options.takes(name := path.relative_to(data).as_posix()):
                left_out.add("by --include or --exclude", name, unit="file")
            elif path.suffix == ".zip" and path.with_suffix("").exists():
                left_out.add("an archive beside its unpacked file", name, unit="file")
            else:
                files[path] = split_in(path.name) or split_in(name.rpartition("/")[0])

    add(data)
    at_top = set(files.values()) - {None}
    for folder in sorted(data.glob("[!.]*/")):
        if not at_top or split_in(folder.name) not in (None, *at_top):
            add(folder)
    # A workbook is often kept beside the CSV that was saved from it.
    if any(split == "train" and table_format(path) != "excel" for path, split in files.items()):
        for path in [path for path in files if table_format(path) == "excel"]:
            left_out.add("a workbook beside a training file of another kind", path.name, unit="file")
            del files[path]
    return files


def check_patterns(folder: Path, options: Reading) -> None:
    """Refuses a pattern that matches nothing, since a typing error would let the wrong files in."""
    for flag, patterns in (("--include", options.include), ("--exclude", options.exclude)):
        for pattern in patterns:
            paths = (path.relative_to(folder) for path in _walk(folder))
            if not any(matches(path.as_posix(), pattern) for path in paths):
                raise InputError(f"{flag} {shlex.quote(pattern)} matches no file in {folder}")


def _walk(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder, followlinks=True):
        yield from (Path(parent, name) for name in names)


def _set_name(path: Path) -> str:
    """Without the ending of a table or a text, and without a shard's number."""
    name = unpacked_name(path)
    if table_format(path) or name.endswith(".txt"):
        name = name.rpartition(".")[0]
    return _SHARD.sub("", name)


def _check_shards(shards: list[Path], data: Path, options: Reading) -> None:
    """Refuses a set that lacks a shard, or is there twice: in two formats or folders, or whole as well."""
    seen: dict[str, Path] = {}
    for path in shards:
        is_rival = path.parent != shards[0].parent or table_format(path) != table_format(shards[0])
        stem = unpacked_name(path).rpartition(".")[0]
        is_whole = len(shards) > 1 and split_in(path.name) and stem == _set_name(path)
        if is_rival or is_whole or seen.setdefault(stem, path) != path:
            other = next(other for other in shards if other != path)
            names = " and ".join(sorted(str(each.relative_to(data)) for each in (other, path)))
            raise InputError(f"{data} has both {names}. Leave one out with --exclude.")
    if (stated := _SHARD.search(shards[0].name)) and stated[2] and not options.include:
        # Those that --exclude has left out are not missing.
        beside = (path for path in shards[0].parent.iterdir() if path.suffix == shards[0].suffix)
        if (count := sum(_set_name(path) == _set_name(shards[0]) for path in beside)) < int(stated[2]):
            raise InputError(
                f"{data} has {count} of the {int(stated[2])} files like {shards[0].name}."
                " Fetch the others, or choose these with --include."
            )
