"""Pairs from a table: TSV, CSV or Excel by its columns, and JSON Lines or Parquet by its keys."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from common.files.delimited import DelimitedRows
from common.files.header import TITLE_ROWS, count_titles
from common.files.lines import Lines, delimited_rows, read_lines
from common.files.records import ParquetRecords
from common.files.tables import table_format
from common.files.workbooks import Sheet
from common.runtime.errors import InputError
from recipes.translation.config import Direction
from recipes.translation.formats.languages import bare, columns_of, count_languages, names_pair

Pair = tuple[str, str]

_NEUTRAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))


def from_table(path: Path, direction: Direction, must_say: bool, encoding: str | None) -> Iterator[Pair]:
    """With `must_say`, the table's name or its columns' names must state the languages."""
    rows: Iterable[tuple[int, list[str]]]
    match table_format(path):
        case "parquet":
            records = ParquetRecords(path)
            return (from_record(record, direction, path, f"row {n}", must_say) for n, record in records)
        case "excel":
            rows = Sheet(path)
        case "csv":
            rows = DelimitedRows(Lines(path, encoding), path, ",")
        case "tsv":
            rows = delimited_rows(path, "\t", encoding)
        case _:
            return _from_json(path, direction, must_say, encoding)
    return _from_cells(rows, path, direction, must_say)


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
            yield from_record(record, direction, path, f"line {number}", must_say)


def from_record(record: Any, direction: Direction, path: Path, where: str, must_say: bool = False) -> Pair:
    if isinstance(record, dict) and isinstance(record.get("translation"), dict):
        record = record["translation"]  # As in the WMT sets on the Hugging Face hub.
    keys = _keys(tuple(record), direction, path, must_say) if isinstance(record, dict) else None
    if not keys or not all(isinstance(record[key], str) for key in keys):
        raise InputError(f"{path}, {where}: expected texts under {direction[0]!r} and {direction[1]!r}")
    source, target = (record[key].replace("\n", " ") for key in keys)
    if re.search("[\ud800-\udfff]", source + target):
        raise InputError(f"{path}, {where}: half of a surrogate pair, which is no character")
    return source, target


def _from_cells(
    all_rows: Iterable[tuple[int, list[str]]], path: Path, direction: Direction, must_say: bool
) -> Iterator[Pair]:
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
    kind = table_format(path)
    for number, cells in chain(top, rows):
        if kind == "excel":  # A sheet's rows end where their content does.
            cells += [""] * (width - len(cells))
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells{' between tabs' * (kind == 'tsv')}, not {width}."
                f" A wider table needs a header with {direction[0]} and {direction[1]}."
            )
        yield cells[columns[0]].replace("\n", " "), cells[columns[1]].replace("\n", " ")
