"""Splits CSV and TSV text into cells, working out the delimiter and whether quotes are syntax."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from common.files.text import split_lines
from common.runtime.errors import InputError

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 200
_MAX_CELL = 2**24


class Row(NamedTuple):
    line: int
    cells: list[str]


def split_rows(text: str, path: Path, usual: str) -> tuple[list[Row], str]:
    """The rows that aren't blank, and the delimiter: `usual`, unless another fits the file better."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    if declared := re.match(r'"?sep=(.)"?\n', text):
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate, usual))
    if delimiter == "\t" and _quotes_are_literal(text, path):
        return list(_literal_rows(text)), delimiter
    return list(_quoted_rows(text, delimiter, path)), delimiter


def usual_width(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width > 1))


def _fit(text: str, delimiter: str, usual: str) -> float:
    """The share of the first rows that this delimiter splits into the same number of cells."""
    share = 0.0
    for quote in ('"', None) if delimiter == "\t" else ('"',):
        reader = csv.reader(
            io.StringIO(text[: 2**20].replace("\r", " ")), delimiter=delimiter, quotechar=quote
        )
        widths = [len(cells) for cells in islice(reader, _SAMPLE_ROWS) if "".join(cells).strip()]
        width, count = Counter(widths).most_common(1)[0] if widths else (1, 0)
        # Some row at the top, the header if there is one, must split too. Else these are a text's commas.
        if width > 1 and width in widths[:10]:
            share = max(share, count / len(widths))
    if delimiter == usual:
        return share + 0.001
    return share if share > 0.6 else 0.0


def _literal_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield Row(number, line.split("\t"))


def _quoted_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline="\n"), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A cell that starts with a quote must end with one,"
            " and a quote inside it is written twice."
        ) from None


def _quotes_are_literal(text: str, path: Path) -> bool:
    """In GLUE's TSV a quote is a character like any other; a spreadsheet's TSV follows CSV's rules."""
    cell = r'(?:"(?:[^"]++|"")*+"|[^"\t\n]*+)'
    if '"' not in text or not re.fullmatch(rf"{cell}(?:[\t\n]{cell})*+", text):
        return True
    literal, quoted = list(_literal_rows(text)), list(_quoted_rows(text, "\t", path))
    if len(literal[0].cells) > 1 and all(re.fullmatch('".*"', cell) for cell in literal[0].cells):
        return False
    width = usual_width(quoted or literal)
    misfits = [sum(len(row.cells) != width for row in rows) for rows in (literal, quoted)]
    if misfits[0] != misfits[1]:
        return misfits[0] < misfits[1]
    if len(literal) != len(quoted):
        # Every line is a whole row, so two stray quotes have paired up across lines.
        return width > 1
    # Both readings fit. A spreadsheet quotes every text, or only the cells that need it.
    enclosed = [[cell for cell in row.cells if cell.startswith('"')] for row in literal]
    needed = all(re.search('[",;]', cell[1:-1]) for cells in enclosed for cell in cells)
    return not (needed or all(enclosed[1:]))
