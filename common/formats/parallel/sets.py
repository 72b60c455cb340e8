"""Which files make up each set of parallel text, for each split and direction."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from common.files import account, find_splits, split_in, table_format
from common.files.store_paths import is_packed
from common.formats.parallel import markup
from common.formats.parallel.pairs import (
    MARKUP_ENDINGS,
    Direction,
    PairReading,
    PairSet,
    best_labels,
    is_bilingual,
    labels_of,
    language_of,
    names_pair,
    spellings,
)
from common.runtime import InputError
from common.runtime.runs import read_typed_record

PACK_RECORD = "pairs.json"
PLAIN_TABLE = (
    "Any data can be given as a train.tsv like this:\n  en<TAB>de\n  A dog runs.<TAB>Ein Hund rennt."
)
_ENDINGS = rf"(?i)(\.(txt|tsv|jsonl|ndjson|json|csv|parquet|xls[xm]|sgml?)|{MARKUP_ENDINGS})?(\.gz|\.zip)?$"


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


class _Side(NamedTuple):
    """A file in one language, and what a name such as generaltest2022.en-de.ref.A.de says of it."""

    path: Path
    set_name: str
    language: str
    label: str
    """The language as the name spells it."""
    role: str
    translator: str


def packed_sets(data: Path) -> list[PackedSet]:
    """Those of a folder that `samestep pack` wrote. Empty for anything else."""
    return read_typed_record(data / PACK_RECORD, Packed).sets if is_packed(data, PACK_RECORD) else []


def find_sets(
    data: Path | None,
    directions: Sequence[Direction],
    options: PairReading,
    named: Mapping[str, Sequence[str]],
    plain_only: bool = False,
) -> dict[str, list[PairSet]]:
    """The sets by split, in the order of the directions. Nothing is read yet.

    Args:
        data: A folder of files or of shards, or one file, which is the training data. None has only `named`.
        directions: With several, each set's name ends in its own, as in val.en-de.
        options: The user's flags.
        named: The splits to find, each with the files that its flag lists in place of a search.
        plain_only: In a folder, find only aligned text, TSV and JSON Lines.
    """
    base = data.parent if data and data.is_file() else data or Path()
    sets = {split: list(_named(base, names, directions, split)) for split, names in named.items()}
    wanted = [split for split, names in named.items() if not names]
    if data and is_packed(data, PACK_RECORD):
        sets |= {split: list(_packed(data, split, directions, options)) for split in wanted}
    elif data and not data.exists():
        raise InputError(f"{data} does not exist")
    elif data and not data.is_file():
        taken = {path for some in sets.values() for pairs in some for path in pairs.paths}
        sets |= _in_folder(data, wanted, directions, options, taken, plain_only)
    elif data and "train" in wanted:
        if not (is_bilingual(data) or data.suffix == ".txt"):
            raise InputError(f"{data} is no table. For aligned files, give their folder.\n{PLAIN_TABLE}")
        sets["train"] = [PairSet("train", direction, (data,)) for direction in directions]

    def completed(pairs: PairSet, split: str) -> PairSet:
        name = pairs.name if split_in(pairs.name) else f"{split}.{pairs.name}"  # As of val/news.tsv.
        name += f".{'-'.join(pairs.direction)}" * (len(directions) > 1)
        return replace(pairs, name=name, options=options, among_several=len(directions) > 1)

    return {split: [completed(pairs, split) for pairs in some] for split, some in sets.items()}


def _named(
    base: Path, names: Sequence[str], directions: Sequence[Direction], split: str
) -> Iterator[PairSet]:
    """The sets that a flag lists: each is one table, or a source file and then a target file."""
    paths, number = [base / name if (base / name).exists() else Path(name) for name in names], 0
    if absent := [path for path in paths if not path.is_file()]:
        raise InputError(f"--{split}-files: there is no file {absent[0]}, in {base} or here")
    while paths:
        count, number = 1 if is_bilingual(paths[0]) else 2, number + 1
        group, paths = tuple(paths[:count]), paths[count:]
        if len(group) < count or any(map(is_bilingual, group[1:])):
            raise InputError(f"--{split}-files: {group[0]} needs its target file after it")
        if count == 2 and len(directions) > 1:
            raise InputError(f"--{split}-files: two files hold one direction. Name them {split}.LANG.")
        for direction in directions:
            # Swapping the languages reverses the direction here too, where the names show it.
            languages = [side and side.language for side in (_side(path, direction) for path in group)]
            name = split if number == 1 else f"{split}{number}"
            yield PairSet(name, direction, group[::-1] if languages[::-1] == list(direction) else group)


def _packed(
    folder: Path, split: str, directions: Sequence[Direction], options: PairReading
) -> Iterator[PairSet]:
    mine = [each for each in packed_sets(folder) if each.split == split and options.takes(each.folder)]
    for direction in directions:
        # Where both directions are packed, they are the same pairs.
        exact = [each for each in mine if each.direction == direction]
        for each in exact or [each for each in mine if each.direction == direction[::-1]]:
            yield PairSet(each.name, direction, (folder / Path(each.folder).name,))


def _in_folder(
    folder: Path,
    wanted: Sequence[str],
    directions: Sequence[Direction],
    options: PairReading,
    taken: set[Path],
    plain_only: bool,
) -> dict[str, list[PairSet]]:
    def is_data(path: Path) -> bool:
        if path in taken or (plain_only and not _is_plain(path)):
            return False
        is_one_side = language_of(_words(path)[-1]) or any(_side(path, each) for each in directions)
        return bool(is_one_side or is_bilingual(path))

    # Where nothing names a split, as in a download from OPUS, all is for training.
    is_unsplit = not any(split_in(path.name) for path in chain(folder.iterdir(), folder.glob("*/*")))
    splits, sets = find_splits(folder, options, is_data, ".*" * (is_unsplit and "train" in wanted)), {}
    with account.LeftOut(folder.name) as left_out:
        for split in wanted:
            files: dict[str, list[Path]] = getattr(splits, split)
            paths = sorted(path for shards in files.values() for path in shards)
            if split == "train":  # Its sets are joined in any case, so each shard can keep its own name.
                files = {str(path): [path] for path in paths}
            sets[split] = [each for to in directions for each in _of_direction(files, to, options.reference)]
            for path in sorted(set(paths).difference(*(pairs.paths for pairs in sets[split]))):
                left_out.add("for another direction or reference", path.name, unit="file")
    return sets


def _of_direction(
    files: dict[str, list[Path]], direction: Direction, reference: str | None
) -> Iterator[PairSet]:
    """The sets among one split's files, which come by the name of their set, with any shards together."""
    sets = [
        *_aligned(
            [path for shards in files.values() for path in shards if not is_bilingual(path)], direction
        ),
        *(
            (name if others else _stem(first), [first, *others], {})
            for name, (first, *others) in files.items()
            if is_bilingual(first) and _holds(first, direction)
        ),
    ]
    editions = {_words(paths[0])[0] for name, paths, _ in sets if names_pair(name, direction)}
    seen: dict[str, Path] = {}
    for name, (first, *others), targets in sorted(sets, key=lambda each: not _is_plain(each[1][0])):
        # WMT has another test set for the way back, which is used only without one for this direction.
        if _is_plain(first) or not (names_pair(name, direction[::-1]) and _words(first)[0] in editions):
            if seen.setdefault(name, first) != first:
                raise _twice(seen[name], first)
            yield PairSet(
                name, direction, (first, *others, *markup.chosen_references(targets, reference, name))
            )


def _aligned(paths: list[Path], direction: Direction) -> Iterator[tuple[str, list[Path], dict[str, Path]]]:
    """Each set's name, source, and targets by translator: files that differ only in language and role."""
    sides = [side for path in sorted(paths) if (side := _side(path, direction))]
    sides.sort(key=lambda side: side.language != direction[0])
    for name in dict.fromkeys(side.set_name for side in sides):
        own = [side for side in sides if side.set_name == name]
        sources, targets = _files_for(own, direction[0], "src"), _files_for(own, direction[1], "ref")
        if sources and targets:
            yield name, [sources[min(sources)]], targets
            continue
        # With a file of a third language beside it, the set is for another direction.
        beside = (_stem(path) for path in own[0].path.parent.iterdir() if not _side(path, direction))
        in_set = re.compile(rf"(^|[._-]){re.escape(name)}[._-]|[._-]{re.escape(name)}$")
        if not (own[0].role or any(map(in_set.search, beside))):
            raise InputError(f"{own[0].path} has no file of the other language beside it. See --exclude.")


def _files_for(sides: list[_Side], language: str, role: str) -> dict[str, Path]:
    """A set's files in one language, by translator. Where WMT has it in both roles, those in this one."""
    labels = best_labels((side.label for side in sides if side.language == language), language)
    sides = [side for side in sides if side.label in labels]
    files: dict[str, Path] = {}
    for side in [side for side in sides if side.role == role] or sides:
        if files.setdefault(side.translator, side.path) != side.path:
            raise _twice(files[side.translator], side.path)
    return files


def _side(path: Path, direction: Direction) -> _Side | None:
    """None unless the file's name ends or begins in one of the two languages, as train.en and en-train do."""
    ends = r"(?P<set>.+?)(?:[._-](?P<role>src|ref)(?:\.(?P<translator>\w+))?)?[._-](?P<label>{})"
    begins = r"(?P<label>{})[._-](?![a-z]{{2}}[._])(?P<set>.+)"  # In de-en.train.fr, the start names a pair.
    for form in (ends, begins):
        for language in sorted(direction, key=len, reverse=True):  # pt-BR before pt
            names = "|".join(map(re.escape, spellings(language)))
            label = f"(?i:{names})(?:[-_][A-Z](?:[A-Z]|[a-z]{{3}}))?"  # Also de-AT and deu_Latn.
            if found := re.fullmatch(form.format(label), _stem(path)):
                parts = found.groupdict("")
                role, translator = parts.get("role", ""), parts.get("translator", "")
                return _Side(path, parts["set"], language, parts["label"], role, translator)
    return None


def _holds(path: Path, direction: Direction) -> bool:
    """Not if the file is for other languages: WMT's XML by its content, and any other by its name."""
    if not table_format(path) and markup.root_of(path) == "dataset":
        return bool(labels_of(tuple(markup.wmt_languages(path)), direction))
    if names_pair(path.name, direction) or names_pair(path.name, direction[::-1]):
        return True
    ours = {word for each in direction for name in spellings(each) for word in re.split("[-_]", name)}
    words = [word for word in _words(path) if word != "to"]
    # Only as in train.en-liv.tsv is a rare code told from a word.
    stated = re.findall(r"(?<=\.)([a-z]{2,3})-([a-z]{2,3})(?=\.)", path.name)
    runs = [run for run in (words[-1:], *pairwise(words)) if all(map(language_of, run))]
    return all(map(ours.issuperset, runs + [run for run in stated if any(map(language_of, run))]))


def _is_plain(path: Path) -> bool:
    """Whether it is aligned text, TSV or JSON Lines, and none of WMT's files."""
    others = rf"(?i)(\.(csv|parquet|xls[xm]|sgml?|zip)|{MARKUP_ENDINGS})(\.gz)?$|[.-](src|ref)\.(?!txt|gz)"
    return not re.search(others, path.name)


def _twice(first: Path, second: Path) -> InputError:
    return InputError(f"{first} and {second.name} are the same set. Leave one out with --exclude.")


def _stem(path: Path) -> str:
    return re.sub(_ENDINGS, "", path.name)


def _words(path: Path) -> list[str]:
    return re.split(r"[._\s-]+", _stem(path).casefold())
