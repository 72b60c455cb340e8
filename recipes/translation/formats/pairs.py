"""Streams sentence pairs from two aligned files, a TSV, JSON Lines or shards."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from common.data import TarShards
from common.files.digest import digest_files
from common.files.header import TITLE_ROWS, count_titles
from common.files.lines import delimited_rows, read_lines
from common.files.tables import table_format
from common.files.text import encoding_key
from common.runtime.errors import InputError
from recipes.translation.config import Direction
from recipes.translation.formats.languages import bare, columns_of, count_languages, names_pair

Pair = tuple[str, str]

_NEUTRAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))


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
        elif path.is_dir():
            pairs = _from_shards(path, self.direction)
        elif table_format(path) == "tsv":
            pairs = _from_tsv(path, self.direction, self.among_several, self.encoding)
        else:
            pairs = _from_json(path, self.direction, self.among_several, self.encoding)
        return ((source.strip(), target.strip()) for source, target in pairs)

    def files_digest(self) -> list[str]:
        """For a cache's key: all that decides which pairs the files give."""
        path = self.paths[0]
        content = _shards(path).fingerprint if path.is_dir() else digest_files(self.paths)
        # A table's name may say which column is which.
        return [content, path.name, encoding_key(self.encoding)]


def is_table(path: Path) -> bool:
    """Whether the file's name says that it holds both languages: TSV or JSON Lines."""
    return table_format(path) in ("tsv", "json")


def _aligned(first: Path, second: Path, encoding: str | None) -> Iterator[Pair]:
    pairs = zip_longest(read_lines(first, encoding), read_lines(second, encoding))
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


@lru_cache(maxsize=64)  # JSON Lines asks again for each line.
def _keys(names: tuple[str, ...], direction: Direction, path: Path, must_say: bool) -> tuple[str, str] | None:
    """Which of a table's names are the source's and the target's."""
    if keys := columns_of(names, direction):
        return keys
    spelt = {bare(name): name for name in names}
    for first, second in _NEUTRAL_NAMES:
        if first in spelt and second in spelt:
            keys = spelt[first], spelt[second]
            return keys[::-1] if _is_reversed(path, direction, must_say) else keys
    return None


def _is_reversed(path: Path, direction: Direction, must_say: bool) -> bool:
    """Whether the file's name puts the target first, for columns that don't name their languages."""
    if names_pair(path.name, direction[::-1]):
        return True
    if must_say and not names_pair(path.name, direction):
        raise InputError(
            f"{path} does not say which languages it holds, and there are several directions."
            f" Name its columns by language, or the file as in train.{'-'.join(direction)}.tsv."
        )
    return False


def _from_json(path: Path, direction: Direction, must_say: bool, encoding: str | None) -> Iterator[Pair]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                raise InputError(f"{path}, line {number}: not a JSON object on one line") from None
            yield _from_record(record, direction, path, f"line {number}", must_say)


def _from_record(record: Any, direction: Direction, path: Path, where: str, must_say: bool = False) -> Pair:
    if isinstance(record, dict) and isinstance(record.get("translation"), dict):
        record = record["translation"]  # As in the WMT sets on the Hugging Face hub.
    keys = _keys(tuple(record), direction, path, must_say) if isinstance(record, dict) else None
    if not keys or not all(isinstance(record[key], str) for key in keys):
        raise InputError(f"{path}, {where}: expected texts under {direction[0]!r} and {direction[1]!r}")
    source, target = (record[key].replace("\n", " ") for key in keys)
    if re.search("[\ud800-\udfff]", source + target):
        raise InputError(f"{path}, {where}: half of a surrogate pair, which is no character")
    return source, target


def _from_tsv(path: Path, direction: Direction, must_say: bool, encoding: str | None) -> Iterator[Pair]:
    all_rows = delimited_rows(path, "\t", encoding)
    rows = ((number, cells) for number, cells in all_rows if "".join(cells).strip())
    top = list(islice(rows, TITLE_ROWS))
    first = count_titles([cells for _, cells in top])
    number, names = top[first] if top else (0, [])
    if keys := _keys(tuple(names), direction, path, must_say):
        columns = [names.index(key) for key in keys]
        width = len(names)
        top = top[first + 1 :]
    elif _keys(tuple(name.strip('"') for name in names), direction, path, must_say):
        raise InputError(
            f"{path}, line {number}: the header is quoted, but the rows don't follow one rule of quoting."
            " Write the table without quotes, or double the quotes within a cell."
        )
    # Two languages' names are no pair, since neither translates the other.
    elif count_languages(names) > 1 or set(map(bare, names)) & set(map(bare, direction)):
        raise InputError(f"{path}, line {number}: the header {names} lacks {' or '.join(direction)}")
    else:  # There is no header.
        columns = [1, 0] if _is_reversed(path, direction, must_say) else [0, 1]
        width = 2
    for number, cells in chain(top, rows):
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells between tabs, not {width}. A wider table"
                f" needs a header with {direction[0]} and {direction[1]}."
            )
        yield cells[columns[0]].replace("\n", " "), cells[columns[1]].replace("\n", " ")


def _shards(folder: Path) -> TarShards:
    try:
        return TarShards(folder)
    except ValueError as error:
        raise InputError(str(error)) from None


def _from_shards(folder: Path, direction: Direction) -> Iterator[Pair]:
    shards = _shards(folder)
    for row in range(len(shards)):
        try:
            sample = shards[row]
        except ValueError as error:
            raise InputError(str(error)) from None
        yield _from_record(sample.get("json"), direction, folder, f"row {row}")
