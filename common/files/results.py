"""Predictions as a file of the kind that its name asks for."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.files.labels import is_number
from common.files.outputs import keep_receipt
from common.runtime.atomic import json_line, new_file, writing
from common.runtime.errors import InputError

Rows = Sequence[Mapping[str, Any]]

# The csv module leaves a lone carriage return bare, which ends the row for every reader. Spreadsheets also
# split a CSV file at semicolons and tabs.
_NEEDS_QUOTES = {",": re.compile(r'[,;\t"\r\n]'), "\t": re.compile(r'[\t"\r\n]')}
# Spreadsheets for East Asia take the full-width signs too.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
ROW_ID = re.compile(r"id:[0-9a-f]{16}")


def row_id(*content: Any) -> str:
    """A row's `id` in predictions and for `Task.row_id`. Unlike its number, no hold-out changes it."""
    return "id:" + hashlib.blake2b(json.dumps(content).encode(), digest_size=8).hexdigest()


def write_rows(path: Path, rows: Rows) -> None:
    """CSV or TSV, with a list of texts as `a|b` and any other as JSON; under any other name, JSON Lines."""
    with rows_file(path) as add:
        add(rows)


@contextmanager
def rows_file(
    path: Path, as_text: bool = False, command: str = "predict"
) -> Iterator[Callable[[Rows], None]]:
    """As `write_rows`, with a function that adds some at a time. `as_text` writes a prediction a line."""
    delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    columns: dict[str, None] = {}

    def lines(row: Mapping[str, Any]) -> Iterator[str]:
        if as_text:
            yield " ".join(str(row["prediction"]).splitlines()) + "\n"
        elif not delimiter:
            yield json_line(row)
        else:
            if not columns:
                columns.update(dict.fromkeys(row))
                yield table_line(columns, delimiter)
            if more := row.keys() - columns.keys():
                raise InputError(
                    f"only some rows have {min(more)!r}, so they fit a .jsonl file, but no table"
                )
            yield table_line(map(row.get, columns), delimiter)

    with new_file(path) as file:

        def add(rows: Rows) -> None:
            with writing(path):
                file.writelines(line for row in rows for line in lines(row))

        yield add
    keep_receipt(path, command)


def table_line(cells: Iterable[Any], delimiter: str) -> str:
    """One row of CSV or TSV, in which no cell can end the row or act as a formula."""
    return (delimiter.join(_cell(value, delimiter) for value in cells) or '""') + "\n"


def _cell(value: Any, delimiter: str) -> str:
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        text = "|".join(value)
    elif isinstance(value, list | dict):
        text = json_line(value).rstrip()
    else:
        text = "" if value is None else str(value)
    # A spreadsheet would run a text such as =1+1, unless an apostrophe comes first.
    if text.lstrip().startswith(_FORMULA_SIGNS) and not is_number(text.strip()):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES[delimiter].search(text) else text


def after_columns(rows: Rows, headings: Sequence[str], cells: Iterator[Sequence[Any]]) -> Rows:
    """Puts each input's `cells` before its row. A heading that the row has too gets the prefix `input_`."""
    names: list[str] = []
    for name in headings:
        while name in rows[0] or name in names:
            name = f"input_{name}"
        names.append(name)
    return [{**dict(zip(names, next(cells), strict=True)), **row} for row in rows]
