"""Finds the training, validation and test sets of each direction."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path

from common.data.store.address import is_address
from common.files.splits import split_named
from common.files.store_paths import is_packed
from common.files.tables import table_format
from common.runtime.errors import InputError
from common.runtime.runs import read_typed_record
from recipes.translation.config import Direction, ScoredFiles
from recipes.translation.formats.languages import language_of, names_pair, spellings
from recipes.translation.formats.pairs import PLAIN_TABLE, PairSet, is_table

log = logging.getLogger(__name__)

PACK_RECORD = "pairs.json"
# The names of WMT, IWSLT and FLORES: newsdev2016, newstest2014, tst2013, devtest.
_MORE_SPLIT_NAMES = {"val": "news(discuss)?dev", "test": r"(news(discuss)?|wmt|dev)?te?st(set|ing)?"}
_LIKE_A_TEST = r"(news|dev)?te?st\w*"
_ENDINGS = r"(\.(txt|tsv|jsonl|ndjson|json|csv|parquet|xls[xm]|sgml?|xml|tmx|xlf|\w*xliff))?(\.gz)?$"


@dataclass(frozen=True)
class PackedSet:
    """One set in a folder of shards."""

    split: str
    name: str
    direction: Direction
    folder: str


@dataclass(frozen=True)
class Packed:
    """What PACK_RECORD holds."""

    sets: list[PackedSet]


def packed_directions(data: Path) -> list[Direction]:
    """The language pairs in a folder that `samestep pack` wrote. Empty for any other folder."""
    return list(dict.fromkeys(packed.direction for packed in _packed_sets(data)))


def find_sets(
    data: Path,
    split: str,
    directions: list[Direction],
    files: ScoredFiles,
    encoding: str | None = None,
    plain_only: bool = False,
) -> list[PairSet]:
    """The sets of one split, for each (source, target) direction. Nothing is read yet.

    Args:
        data: A folder of text files or of shards, or one table, which counts as training data.
        split: "train", "val" or "test".
        directions: With several, each set's name ends in its own, as in val.en-de.
        files: Flags such as --val-files, which take the place of searching the folder.
        encoding: That of the text files. None detects it.
        plain_only: In a folder, find only aligned text, TSV and JSON Lines.
    """
    if not (data.exists() or is_address(data)):
        raise InputError(f"{data} does not exist")
    if named := getattr(files, f"{split}_files"):
        sets = list(_named(data if data.is_dir() else data.parent, named, directions, split))
    elif data.is_file():
        if not is_table(data):
            raise InputError(
                f"{data} is not a table, TMX or XLIFF. For two aligned files, give their folder."
                f"\n{PLAIN_TABLE}"
            )
        sets = [PairSet(split, direction, (data,)) for direction in directions if split == "train"]
    else:
        paths = [path for path in sorted(data.glob("[!.]*")) if path.is_file() and _split_of(path) == split]
        usable = [path for path in paths if _is_plain(path) or not plain_only]
        sets = [found for direction in directions for found in _in_folder(data, usable, split, direction)]
        _warn_of_unused(paths, sets, directions)
    if len(directions) > 1:
        sets = [
            replace(found, name=f"{found.name}.{'-'.join(found.direction)}", among_several=True)
            for found in sets
        ]
    return [replace(found, encoding=encoding) for found in sets]


def _named(folder: Path, names: Sequence[str], directions: list[Direction], split: str) -> Iterator[PairSet]:
    """The sets that a flag lists: each is one table, or a source file and then a target file."""
    paths = [folder / name if (folder / name).exists() else Path(name) for name in names]
    number = 0
    while paths:
        number += 1
        count = 1 if is_table(paths[0]) else 2
        group, paths = tuple(paths[:count]), paths[count:]
        if absent := [path for path in group if not path.is_file()]:
            raise InputError(f"--{split}-files: there is no file {absent[0]}, in {folder} or here")
        if len(group) < count or (count == 2 and is_table(group[1])):
            raise InputError(f"--{split}-files: {group[0]} needs its target file after it")
        if count == 2 and len(directions) > 1:
            raise InputError(
                f"--{split}-files: two files hold one direction. For several, name them train.LANG."
            )
        for direction in directions:
            # Swapping the languages reverses the direction here too, where the names show it.
            swapped = count == 2 and all(map(_without, map(_stem, group), direction[::-1]))
            name = split if number == 1 else f"{split}{number}"
            yield PairSet(name, direction, group[::-1] if swapped else group)


def _in_folder(folder: Path, listed: list[Path], split: str, direction: Direction) -> Iterator[PairSet]:
    if is_packed(folder, PACK_RECORD):
        # Where both directions are packed, they are the same pairs.
        mine = [packed for packed in _packed_sets(folder) if packed.split == split]
        exact = [packed for packed in mine if packed.direction == direction]
        for packed in exact or [packed for packed in mine if packed.direction == direction[::-1]]:
            yield PairSet(packed.name, direction, (folder / Path(packed.folder).name,))
        return
    paths = [path for path in listed if _may_hold(path, direction)]
    plain = list(_paired([path for path in paths if _is_plain(path)], direction))
    yield from plain
    others = list(
        _paired(_one_side_each([path for path in paths if not _is_plain(path)], direction), direction)
    )
    # WMT has another test set for the way back, and a corpus often comes in several formats at once.
    editions = {_words(found.paths[0])[0] for found in others if names_pair(found.name, direction)}
    for found in others:
        is_back = names_pair(found.name, direction[::-1]) and _words(found.paths[0])[0] in editions
        if not is_back and found.name not in (other.name for other in plain):
            yield found


def _paired(paths: list[Path], direction: Direction) -> Iterator[PairSet]:
    aligned = [path for path in paths if not is_table(path)]
    sources, targets = (_by_name(aligned, language) for language in direction)
    for name, path in (sources | targets).items():
        if name in sources and name in targets:
            yield PairSet(name, direction, (sources[name], targets[name]))
        # With a file of a third language beside it, this set just isn't of this direction.
        elif _is_plain(path) and not any(
            name == _stem(other).rpartition(".")[0] for other in paths if other != path
        ):
            raise InputError(f"{path} has no file of the other language beside it")
    for name, path in _by_name([path for path in paths if is_table(path)], None).items():
        if name in sources and name in targets:
            raise InputError(
                f"{path.parent} has {name} both as {path.name} and as {sources[name].name}; keep one"
            )
        yield PairSet(name, direction, (path,))


def _is_plain(path: Path) -> bool:
    if kind := table_format(path):
        return kind in ("tsv", "json")
    return not is_table(path) and not re.search(r"\.(sgml?|xml)(\.gz)?$", path.name, re.IGNORECASE)


def _one_side_each(paths: list[Path], direction: Direction) -> list[Path]:
    """Where WMT has a language both as -src and as -ref, the one that fits the direction."""
    role = rf"-(src\.{direction[0]}|ref\.{direction[1]})\."
    fitting = {_stem(path): path for path in paths if re.search(role, path.name)}
    return [path for path in paths if fitting.get(_stem(path), path) == path]


def _warn_of_unused(paths: list[Path], sets: list[PairSet], directions: list[Direction]) -> None:
    used = {path for found in sets for path in found.paths}
    ours = {word for direction in directions for language in direction for word in spellings(language)}
    unused = [
        path.name for path in paths if path not in used and (is_table(path) or ours & set(_words(path)))
    ]
    if unused:
        log.warning(
            "not used, since they are not named for these languages, or are another form of a set: %s."
            " --train-files, --val-files and --test-files take any file.",
            ", ".join(unused),
        )


def _packed_sets(folder: Path) -> list[PackedSet]:
    return read_typed_record(folder / PACK_RECORD, Packed).sets if is_packed(folder, PACK_RECORD) else []


def _by_name(paths: list[Path], language: str | None) -> dict[str, Path]:
    """Files by the name of their set. With a `language`, only that language's files."""
    found: dict[str, Path] = {}
    for path in paths:
        name = _without(_stem(path), language) if language else _stem(path)
        if name and found.setdefault(name, path) != path:
            raise InputError(f"{found[name]} and {path.name} are the same set; keep one")
    return found


def _stem(path: Path) -> str:
    """Without the ending, and of WMT's SGML without the -src or -ref that would part two files of a set."""
    name = re.sub(r"-(src|ref)(?=\.[\w-]+\.sgm)", "", path.name)
    return re.sub(_ENDINGS, "", name, flags=re.IGNORECASE)


def _without(stem: str, language: str) -> str | None:
    """`train` of train.en or en-train. None if the name is not of this language."""
    # In de-en.train.en, the beginning names the pair.
    begins = rf"{language}[._-](?![a-z]{{2}}[._])(.+)"
    found = re.fullmatch(rf"(.+)[._-]{language}|{begins}", stem, re.IGNORECASE)
    return found and (found[1] or found[2])


def _may_hold(path: Path, direction: Direction) -> bool:
    """Not if its name states another pair, as train.en-fr.en or train_en_fr.tsv does for en and de."""
    if names_pair(path.name, direction) or names_pair(path.name, direction[::-1]):
        return True
    stated = re.search(r"(?:^|[._])([a-z]{2})-([a-z]{2})(?:[._]|$)", _stem(path))
    if stated and stated[0].strip("._") not in direction:
        return False
    ours = spellings(direction[0]) | spellings(direction[1])
    words = [word for word in _words(path) if word != "to"]
    if is_table(path) and words[-1] not in ours and language_of(words[-1]):
        return False
    # An aligned file's last word is its own language, whatever stands before it.
    neighbours = pairwise(words if is_table(path) else words[:-1])
    return not any(all(map(language_of, pair)) and not ours.issuperset(pair) for pair in neighbours)


def _words(path: Path) -> list[str]:
    return re.split(r"[._\s-]+", _stem(path).casefold())


def _split_of(path: Path) -> str | None:
    """A word that only begins like "test", as testament does, yields to any word that names a split."""
    words = [re.sub(r"\d+$", "", word) for word in _words(path)]
    named = (split_named(word, _MORE_SPLIT_NAMES) for word in words)
    loosely = ("test" for word in words if re.fullmatch(_LIKE_A_TEST, word))
    return next(filter(None, chain(named, loosely)), None)
