"""Predictions as a file of the kind that its name asks for."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.files.atomic import json_line, new_file, writing
from common.files.header import is_number

Rows = Sequence[Mapping[str, Any]]


def write_rows(path: Path, rows: Rows) -> None:
    """CSV or TSV, with a list of texts as `a|b` and any other as JSON; under any other name, JSON Lines."""
    with rows_file(path) as add:
        add(rows)


@contextmanager
def rows_file(path: Path, as_text: bool = False) -> Iterator[Callable[[Rows], None]]:
    """As `write_rows`, with a function that adds some at a time. `as_text` writes a prediction a line."""
    delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    with new_file(path) as file:
        table = csv.writer(file, delimiter=delimiter or ",", lineterminator="\n")
        columns: list[str] = []

        def add(rows: Rows) -> None:
            with writing(path):
                if as_text:
                    file.writelines(f"{row['prediction']}\n" for row in rows)
                elif not delimiter:
                    file.writelines(map(json_line, rows))
                else:
                    if rows and not columns:
                        columns.extend(rows[0])
                        table.writerow(map(_cell, columns))
                    table.writerows(map(_cell, row.values()) for row in rows)

        yield add


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text such as =1+1 as a formula, unless an apostrophe comes first."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "|".join(value)
    elif isinstance(value, list | dict):
        value = json_line(value).rstrip()
    if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) and not is_number(value.strip()):
        return f"'{value}"
    return value


def after_columns(rows: Rows, headings: Sequence[str], cells: Iterator[Sequence[Any]]) -> Rows:
    """Each row behind the next cells of its input. A heading that is taken gets `input_` before it."""
    names: list[str] = []
    for name in headings:
        while name in rows[0] or name in names:
            name = f"input_{name}"
        names.append(name)
    return [{**dict(zip(names, next(cells), strict=True)), **row} for row in rows]
