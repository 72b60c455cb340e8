"""One reader for CSV, TSV, JSON Lines and Parquet."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.files.delimited import split_rows
from common.files.header import Header, column_name, find_header
from common.files.quoting import usual_width
from common.files.text import read_text, split_lines
from common.runtime.errors import InputError, suggest

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
}


@dataclass
class Table:
    """Cells of CSV and TSV stay the strings that they are: `NA` is not missing, and `007` is not 7."""

    path: Path
    columns: list[str]
    """Names as `column_name` gives them. Without a header they are "1", "2" and so on."""
    rows: list[list[Any]]
    lines: list[int]
    """Where each row starts in the file."""
    unit: str = "line"
    """What `lines` counts: a line of text, an item of a JSON array, or a row of Parquet."""
    has_header: bool = True
    delimiter: str | None = None
    misshapen: list[str] = field(default_factory=list)
    """A message for each line that was left out because it has the wrong number of cells."""

    def where(self, row: int) -> str:
        """A row's file and line, for a message."""
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def index(self, column: str) -> int:
        """The position from 0 of a column that is given by its name, or by its number from 1."""
        name = column_name(column)
        if self.columns.count(name) > 1:
            raise InputError(f"{self.path} has several columns named {column!r}; give the column's number")
        if name in self.columns:
            return self.columns.index(name)
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        raise InputError(f"{self.path} has no column {column!r}. {suggest(name, self.columns)}")

    def column(self, column: str) -> list[Any]:
        """All cells of a column that is given by its name, or by its number from 1."""
        index = self.index(column)
        return [row[index] for row in self.rows]


def table_format(path: Path) -> str | None:
    """What a file's name says that it is: "csv", "tsv", "json", "parquet" or None."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_table(
    path: Path,
    known_columns: Collection[str] = (),
    header: Header = "auto",
    allow_misshapen: bool = False,
    encoding: str | None = None,
) -> Table:
    """Reads a whole table into memory. Its format goes by its name, and text formats may be gzipped.

    Args:
        path: A .csv, .tsv, .jsonl, .json or .parquet file.
        known_columns: Names that mark a row of CSV or TSV as the header.
        header: Whether CSV or TSV has a header, or "auto" to work that out.
        allow_misshapen: List rows with the wrong number of cells in `Table.misshapen`, and don't raise.
        encoding: That of a text format. None detects it.
    """
    match table_format(path):
        case "parquet":
            table = _read_parquet(path)
        case "json":
            table = _read_json(path, encoding)
        case "csv" | "tsv" as kind:
            usual_delimiter = "," if kind == "csv" else "\t"
            table = _read_delimited(path, usual_delimiter, known_columns, header, encoding)
        case _:
            raise InputError(
                f"{path} is not named as a table: .csv, .tsv, .jsonl or .parquet, or one of them .gz"
            )
    if table.misshapen and not (allow_misshapen and table.rows):
        raise InputError(table.misshapen[0])
    if not table.rows:
        raise InputError(f"{path} has no rows")
    return table


def _read_delimited(
    path: Path, usual: str, known: Collection[str], header: Header, encoding: str | None
) -> Table:
    rows, delimiter = split_rows(read_text(path, encoding), path, usual)
    if not rows:
        raise InputError(f"{path} has no rows")
    width = usual_width(rows)
    header_at = find_header(rows, width, {column_name(name) for name in known}, header, path)
    if header_at is None:
        names, body = [""] * width, rows
    else:
        header_cells = rows[header_at].cells
        names = [column_name(cell) for cell in header_cells]
        # Files that were joined with `cat` repeat the header.
        body = [row for row in rows[header_at + 1 :] if row.cells != header_cells]
    # Spreadsheets leave empty columns on the right.
    while (
        len(names) > 1
        and not names[-1]
        and not any("".join(cells[len(names) - 1 :]).strip() for _, cells in body)
    ):
        names.pop()
    columns = [name or str(number) for number, name in enumerate(names, 1)]
    table = Table(path, columns, [], [], has_header=header_at is not None, delimiter=delimiter)
    for line, cells in body:
        if len(cells) < len(columns) or "".join(cells[len(columns) :]).strip():
            hint = f" A cell that holds {delimiter!r} must be in quotes." if len(cells) > len(columns) else ""
            table.misshapen.append(f"{path}, line {line}: {len(cells)} cells, not {len(columns)}.{hint}")
        else:
            table.rows.append(cells[: len(columns)])
            table.lines.append(line)
    return table


def _read_json(path: Path, encoding: str | None) -> Table:
    text = read_text(path, encoding)
    is_array = text.lstrip().startswith("[")
    records, lines = [], []
    for number, record in _json_values(text, path, is_array):
        if not isinstance(record, dict):
            raise InputError(f"{path}, {'item' if is_array else 'line'} {number}: expected a JSON object")
        records.append({column_name(name): value for name, value in record.items()})
        lines.append(number)
    columns = list(dict.fromkeys(name for record in records for name in record))
    rows = [[record.get(name) for name in columns] for record in records]
    return Table(path, columns, rows, lines, unit="item" if is_array else "line")


def _json_values(text: str, path: Path, is_array: bool) -> Iterator[tuple[int, Any]]:
    number = 1
    try:
        if is_array:
            yield from enumerate(json.loads(text), 1)
            return
        for number, line in enumerate(split_lines(text), 1):
            if line.strip():
                yield number, json.loads(line.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {number + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {number}: not usable JSON ({error})") from None


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet  # Slow to import, and most runs don't need it.

    try:
        data = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not readable as Parquet: {error}") from None
    rows = [list(row) for row in zip(*(column.to_pylist() for column in data.columns), strict=True)]
    columns = [column_name(name) for name in data.column_names]
    return Table(path, columns, rows, lines=list(range(1, len(rows) + 1)), unit="row")
