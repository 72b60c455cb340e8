"""Streams sentence pairs from two aligned files, from one file with both languages, or from shards."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from common.data import TarShards
from common.data.store.address import is_address
from common.files.digest import digest_files
from common.files.lines import read_lines
from common.files.tables import table_format
from common.files.text import encoding_key
from common.runtime.errors import InputError
from recipes.translation.config import Direction
from recipes.translation.formats import markup, tmx, wmt, xliff
from recipes.translation.formats.tables import Pair, from_record, from_table

__all__ = ["PLAIN_TABLE", "Pair", "PairSet", "is_table", "sentences_in"]

PLAIN_TABLE = (
    "Any data can be given as a train.tsv like this:\n  en<TAB>de\n  A dog runs.<TAB>Ein Hund rennt."
)
_XML_ENDINGS = (".xml", ".tmx", ".xlf", ".xliff", ".sdlxliff", ".mqxliff")
_XML_LAYOUTS = {layout.ROOT: layout.units for layout in (tmx, wmt, xliff)}


@dataclass(frozen=True)
class PairSet:
    """One set of parallel text. Iterating over it reads (source, target) pairs from its files."""

    name: str
    direction: Direction
    paths: tuple[Path, ...]
    """A source and a target file, or one table, or a folder of shards."""
    among_several: bool = False
    """With other directions in the run, a table must say which languages it holds."""
    encoding: str | None = None
    """That of the text files. None detects it for each."""

    def __iter__(self) -> Iterator[Pair]:
        path = self.paths[0]
        if len(self.paths) == 2:
            pairs = _aligned(path, self.paths[1], self.encoding)
        elif _holds_shards(path):
            pairs = _from_shards(path, self.direction)
        elif table_format(path) or not is_table(path):
            pairs = from_table(path, self.direction, self.among_several, self.encoding)
        else:
            pairs = _from_xml(path, self.direction)
        return ((source.strip(), target.strip()) for source, target in pairs)

    def files_digest(self) -> list[str]:
        """For a cache's key: all that decides which pairs the files give."""
        path = self.paths[0]
        content = _shards(path).fingerprint if _holds_shards(path) else digest_files(self.paths)
        # A table's name may say which column is which.
        return [content, path.name, encoding_key(self.encoding)]


def is_table(path: Path) -> bool:
    """Whether the file is of a kind that holds both languages."""
    is_xml = path.name.lower().removesuffix(".gz").endswith(_XML_ENDINGS)
    return bool(table_format(path)) or (is_xml and not wmt.has_segments(path))


def sentences_in(path: Path, encoding: str | None) -> Iterator[str]:
    """Of a file in one language: its lines, or the segments of WMT's SGML."""
    return (
        iter(wmt.segments(path, encoding).values()) if wmt.has_segments(path) else read_lines(path, encoding)
    )


def _from_xml(path: Path, direction: Direction) -> Iterator[Pair]:
    if not (units := _XML_LAYOUTS.get(root := markup.root_of(path))):
        raise InputError(f"{path} begins with <{root}>, so it is not TMX, XLIFF or WMT's XML.\n{PLAIN_TABLE}")
    return markup.pairs_of(units(path), direction, path)


def _aligned(first: Path, second: Path, encoding: str | None) -> Iterator[Pair]:
    if wmt.has_segments(first) and wmt.has_segments(second):
        yield from wmt.aligned_segments(first, second, encoding)
        return
    pairs = zip_longest(sentences_in(first, encoding), sentences_in(second, encoding))
    for both, (source, target) in enumerate(pairs):
        if source is None or target is None:
            # The longer file is read to its end, so that the message can give both counts.
            extra_lines = (one or other or "" for one, other in chain([(source, target)], pairs))
            has_text = Counter(bool(line.strip()) for line in extra_lines)
            longer = both + has_text.total()
            counts = (both, longer) if source is None else (longer, both)
            cause = "" if has_text[True] else ". The extra lines at the end are blank."
            raise InputError(f"{first} has {counts[0]} lines, but {second} has {counts[1]}{cause}")
        yield source, target


def _holds_shards(path: Path) -> bool:
    return path.is_dir() or is_address(path)


def _shards(folder: Path) -> TarShards:
    try:
        return TarShards(folder)
    except ValueError as error:
        raise InputError(str(error)) from None


def _from_shards(folder: Path, direction: Direction) -> Iterator[Pair]:
    shards = _shards(folder)
    shards.read_ahead(range(len(shards)))  # From an object store, they then come in a few large requests.
    for row in range(len(shards)):
        try:
            sample = shards[row]
        except ValueError as error:
            raise InputError(str(error)) from None
        yield from_record(sample.get("json"), direction, folder, f"row {row}")
