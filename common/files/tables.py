"""One reader for CSV, TSV, JSON Lines, Parquet and Excel, which streams a table or holds it in memory."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from common.files.delimited import DelimitedRows
from common.files.header import SAMPLE_ROWS, TITLE_ROWS, Header, column_name, find_header
from common.files.lines import LONGEST_ROW, Lines
from common.files.quoting import Row, commonest_width
from common.files.records import JsonRecords, ParquetRecords
from common.files.workbooks import Sheet
from common.runtime.errors import InputError, suggest
from common.runtime.waiting import counted

ENDINGS = ".csv, .tsv, .jsonl, .parquet or .xlsx"
"""For messages."""
_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 2000, 1000
_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".xlsx": "excel",
    ".xlsm": "excel",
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
    """What `lines` counts: a line of text, an item of a JSON array, or a row of Parquet or Excel."""
    has_header: bool = True
    delimiter: str | None = None
    misshapen: list[str] = field(default_factory=list)
    """A message for each line that was left out because it has the wrong number of cells."""
    headings: list[str] = field(default_factory=list)
    """The columns' names as the file spells them."""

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


@dataclass(frozen=True)
class TableStream:
    """A table that stays in its file. Each iteration reads it anew."""

    sample: Table
    """Its columns, with a few thousand rows from all over it. Their long texts are cut short."""
    _read: Callable[[], Iterator[tuple[int, list[Any] | str]]]

    def __iter__(self) -> Iterator[tuple[int, list[Any] | str]]:
        """Each row's line, and its cells or else a message that it has the wrong number of them."""
        return counted(self._read(), f"reading {self.sample.path.name}")

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        """Each row's line and cells. A wrong number of them is an error."""
        for line, cells in self:
            if isinstance(cells, str):
                raise InputError(cells)
            yield line, cells


def table_format(path: Path) -> str | None:
    """What a file's name says that it is: "csv", "tsv", "json", "parquet", "excel" or None."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def open_table(
    path: Path,
    known_columns: Collection[str] = (),
    header: Header = "auto",
    encoding: str | None = None,
    keep_all: bool = False,
) -> TableStream:
    """Finds a table's columns. Its format goes by its name, and text formats may be gzipped.

    Args:
        path: A .csv, .tsv, .jsonl, .json, .parquet or .xlsx file.
        known_columns: Names that mark a row of CSV, TSV or Excel as the header.
        header: Whether such a table has a header, or "auto" to work that out.
        encoding: That of a text format. None detects it.
        keep_all: Keep empty rows and those that equal the header, so that predictions line up with the input.
    """
    known = {column_name(name) for name in known_columns}
    match table_format(path):
        case "parquet":
            stream = _of_records(path, ParquetRecords(path))
        case "json":
            stream = _of_records(path, JsonRecords(path, encoding))
        case "excel":
            stream = _of_cells(Table(path, [], [], [], unit="row"), Sheet(path), known, header, keep_all)
        case "csv" | "tsv" as kind:
            rows = DelimitedRows(Lines(path, encoding, LONGEST_ROW), path, "," if kind == "csv" else "\t")
            stream = _of_cells(
                Table(path, [], [], [], delimiter=rows.delimiter), rows, known, header, keep_all
            )
        case _:
            raise InputError(f"{path} is not named as a table: {ENDINGS}. A text file may end in .gz too.")
    _fill_sample(stream)
    return stream


def read_table(
    path: Path,
    known_columns: Collection[str] = (),
    header: Header = "auto",
    allow_misshapen: bool = False,
    encoding: str | None = None,
) -> Table:
    """Reads a whole table into memory. The arguments are those of `open_table`, and:

    Args:
        allow_misshapen: List rows with the wrong number of cells in `Table.misshapen`, and don't raise.
    """
    stream = open_table(path, known_columns, header, encoding)
    table = replace(stream.sample, rows=[], lines=[], misshapen=[])
    for line, cells in stream if allow_misshapen else stream.rows():
        if isinstance(cells, str):
            table.misshapen.append(cells)
        else:
            table.rows.append(cells)
            table.lines.append(line)
    return table


def _fill_sample(stream: TableStream) -> None:
    """Takes every row, then every second one, and so on, so that the size need not be known."""
    sample, stride, count, fault = stream.sample, 1, 0, ""
    for line, cells in stream:
        if isinstance(cells, str):
            fault = fault or cells
            continue
        if count % stride == 0:
            sample.rows.append(_cut_short(cells))
            sample.lines.append(line)
            if len(sample.rows) == 2 * _SAMPLED_ROWS:
                sample.rows, sample.lines, stride = sample.rows[::2], sample.lines[::2], 2 * stride
        count += 1
    if not count:
        raise InputError(fault or f"{sample.path} has no rows")


def _cut_short(cells: list[Any]) -> list[Any]:
    return [cell[:_SAMPLED_CHARACTERS] if isinstance(cell, str | bytes) else cell for cell in cells]


def _of_records(path: Path, records: JsonRecords | ParquetRecords) -> TableStream:
    named = lru_cache(column_name)
    if isinstance(records, ParquetRecords):
        headings = records.schema.names
    else:
        all_records = counted(records, f"reading {path.name}")
        headings = list({named(name): name for _, record in all_records for name in record}.values())
    columns = list(map(named, headings))

    def read() -> Iterator[tuple[int, list[Any]]]:
        for number, record in records:
            cells = {named(name): value for name, value in record.items()}
            yield number, [cells.get(name) for name in columns]

    return TableStream(Table(path, columns, [], [], unit=records.unit, headings=headings), read)


def _of_cells(
    table: Table, rows: Iterable[Row], known: set[str], header: Header, keep_all: bool
) -> TableStream:
    """Goes through all rows once, to find the header and the columns that are in use."""
    top: list[Row] = []
    widths: Counter[int] = Counter()
    used = 0
    for line, cells in counted(rows, f"reading {table.path.name}"):
        if not "".join(cells).strip():
            continue
        widths[len(cells)] += 1
        if len(top) < SAMPLE_ROWS:
            top.append(Row(line, _cut_short(cells)))
        if len(cells) > used and len(top) > TITLE_ROWS:
            used = max(used, _filled_width(cells))
    if not top:
        raise InputError(f"{table.path} has no rows")

    # A sheet's rows end where their content does.
    width = commonest_width(widths) if table.delimiter else max(widths)
    header_at = find_header(top, width, known, header, table.path)
    header_row = Row(0, []) if header_at is None else top[header_at]
    names = [column_name(cell) for cell in header_row.cells] or [""] * width
    names += [""] * (0 if table.delimiter else width - len(names))
    used = max([used, 1, *(_filled_width(row.cells) for row in top[header_at or 0 : TITLE_ROWS])])
    # Spreadsheets leave empty columns on the right.
    table.columns = [name or str(number) for number, name in enumerate(names[:used], 1)]
    written = zip_longest(header_row.cells[:used], table.columns, fillvalue="")
    table.headings = [cell.strip() or name for cell, name in written]
    table.has_header = header_at is not None
    return TableStream(table, partial(_body, table, rows, header_row, keep_all))


def _filled_width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _body(
    table: Table, rows: Iterable[Row], header: Row, keep_all: bool
) -> Iterator[tuple[int, list[str] | str]]:
    width, empty_lines = len(table.columns), []
    for line, cells in rows:
        is_blank = not "".join(cells).strip()
        # Files that were joined with `cat` repeat the header.
        if line <= header.line or (not keep_all and (is_blank or cells == header.cells)):
            continue
        if not cells:
            # That is an empty row only where one would look so, and not at the file's end.
            empty_lines += [line] if width == 1 or not table.delimiter else []
            continue
        while empty_lines:
            yield empty_lines.pop(0), [""] * width
        if len(cells) == width:
            yield line, cells
        elif "".join(cells[width:]).strip() or (len(cells) < width and table.delimiter and not is_blank):
            hint = f" A cell that holds {table.delimiter!r} must be in quotes." if len(cells) > width else ""
            yield line, f"{table.path}, line {line}: {len(cells)} cells, not {width}.{hint}"
        else:
            yield line, (cells + [""] * width)[:width]
