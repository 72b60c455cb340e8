"""Decides whether the double quotes in a tab- or bar-separated file are CSV syntax or part of the text.

Corpora such as GLUE and LJSpeech never quote a cell, and a CSV parser would merge their rows at each stray
quote. Spreadsheets and pandas do quote. The file doesn't say which wrote it, so there are two tests:

- `is_quoted_table` weighs both readings of a table in memory, and takes the one whose rows fit better.
- `is_quoted_corpus` streams, and asks for proof, because running text is full of quotations.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from common.files.text import split_lines
from common.runtime.errors import InputError

# For every parser here. The csv module's own limit is 131,072 characters, which one document can exceed.
_MAX_CELL = 2**24


class Row(NamedTuple):
    """A row's cells, and the number from 1 of the line on which it starts."""

    line: int
    cells: list[str]


def allow_long_cells() -> None:
    """Call this before using the csv module, whose limit is global."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))


def usual_width(rows: list[Row]) -> int:
    """The most common number of cells. In a tie, a single cell loses, since it may be a title."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width > 1))


def literal_rows(text: str) -> Iterator[Row]:
    """The rows of a TSV text that aren't blank, with quotes as ordinary characters."""
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield Row(number, line.split("\t"))


def quoted_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """The rows of a text that aren't blank, by CSV's rules."""
    allow_long_cells()
    lines = io.StringIO(text, newline="\n")
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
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


def quoted_records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    """Streams rows by CSV's rules: the number of each one's last line, its cells, and its raw text."""
    written: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            written.append(line.replace("\r", " ") + "\n")
            yield written[-1]

    allow_long_cells()
    reader = csv.reader(recorded_lines(), delimiter=delimiter, strict=True)
    for cells in reader:
        yield reader.line_num, cells, "".join(written)
        written.clear()


def is_quoted_table(text: str, path: Path) -> bool:
    """Whether a TSV text is better read by CSV's rules than with literal quotes."""
    valid_cell = r'(?:"(?:[^"]++|"")*+"|[^"\t\n]*+)'
    if '"' not in text or not re.fullmatch(rf"{valid_cell}(?:[\t\n]{valid_cell})*+", text):
        return False
    literal = list(literal_rows(text))
    quoted = list(quoted_rows(text, "\t", path))
    first = literal[0].cells
    if len(first) > 1 and all(re.fullmatch('".*"', cell) for cell in first):
        return True

    width = usual_width(quoted or literal)
    literal_misfits = sum(len(row.cells) != width for row in literal)
    quoted_misfits = sum(len(row.cells) != width for row in quoted)
    if literal_misfits != quoted_misfits:
        return quoted_misfits < literal_misfits
    if len(literal) != len(quoted):
        # Every line is a whole row, so two stray quotes have paired up across lines.
        return width == 1
    # Both readings fit. A spreadsheet quotes every text, or only the cells that need it.
    enclosed = [[cell for cell in row.cells if cell.startswith('"')] for row in literal]
    all_need_it = all(re.search('[",;]', cell[1:-1]) for cells in enclosed for cell in cells)
    return all_need_it or all(enclosed[1:])


def is_quoted_corpus(lines: Iterable[str], delimiter: str) -> bool:
    """Whether a CSV writer with one consistent rule for quoting would have written exactly these lines."""
    # A rule is a pattern that finds the cells to quote. Some writers also quote for a comma or semicolon.
    always = ""
    minimal = f'["\n{delimiter}]'
    rules = [always, minimal, *(f'["\n{delimiter}{marks}]' for marks in (",", ";", ",;"))]
    some_need_quotes = False
    quoted_marks: set[str] = set()
    plain_marks: set[str] = set()
    width = 0
    try:
        for _, cells, written in quoted_records(lines, delimiter):
            has_quote = '"' in written
            if has_quote or (always in rules and written.strip()):
                rules = [rule for rule in rules if written in _as_written(cells, delimiter, rule)]
                some_need_quotes |= any(re.search(minimal, cell) for cell in cells)
            if not rules:
                return False
            (quoted_marks if has_quote else plain_marks).update(re.findall("[,;]", written))
            # If each line has the cells of a whole row, two stray quotes have paired up across them.
            width = width or max(2, len(cells))
            spanned = written.split("\n")[:-1]
            if len(spanned) > 1 and all(line.count(delimiter) == width - 1 for line in spanned):
                return False
    except csv.Error:
        return False
    # Quotes around commas and semicolons prove a writer only if no unquoted row has those marks.
    quotes_for_marks = rules[0] != minimal and not quoted_marks & plain_marks
    return always in rules or some_need_quotes or quotes_for_marks


def _as_written(cells: list[str], delimiter: str, rule: str) -> Iterator[str]:
    """The lines that a writer may make of a row, if it quotes the cells in which `rule` is found."""
    quoted = ['"' + cell.replace('"', '""') + '"' if re.search(rule, cell) else cell for cell in cells]
    # Writers that quote every text differ on what is no text: nothing, an empty cell, or also a number.
    for exempt in ("(?!)", "", r"[\d.]*"):
        choices = zip(cells, quoted, strict=True)
        yield delimiter.join(cell if re.fullmatch(exempt, cell) else text for cell, text in choices) + "\n"
