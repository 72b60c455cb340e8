"""Decides whether the double quotes in a tab- or bar-separated file are CSV syntax or part of the text.

Corpora such as GLUE and LJSpeech never quote a cell, and a CSV parser would merge their rows at each stray
quote. Spreadsheets and pandas do quote. The file doesn't say which wrote it, and running text is full of
quotations. So there is one rule for all recipes: quotes are text, unless the whole file proves otherwise.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from common.runtime.errors import InputError

# For every parser here. The csv module's own limit is 131,072 characters, which one document can exceed.
_MAX_CELL = 2**24
# In a smaller table, a column may hold nothing but quotations by chance.
_ROWS_FOR_PROOF = 3


class Row(NamedTuple):
    """A row's cells, and the number from 1 of the line on which it starts."""

    line: int
    cells: list[str]


def allow_long_cells() -> None:
    """Call this before using the csv module, whose limit is global."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))


def usual_width(rows: list[Row]) -> int:
    """The most common number of cells. In a tie, a single cell loses, since it may be a title."""
    return commonest_width(Counter(len(row.cells) for row in rows))


def commonest_width(counts: Counter[int]) -> int:
    """As `usual_width`, from the number of rows that have each width."""
    return max(counts, key=lambda width: (counts[width], width > 1))


def quoted_rows(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Row]:
    """The rows of a text by CSV's rules. An empty line has no cells."""
    allow_long_cells()
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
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


def is_quoted(lines: Iterable[str], delimiter: str) -> bool:
    """Whether a file's quotes are CSV's. `lines` is iterated over several times."""
    if not any(line.startswith('"') or f'{delimiter}"' in line for line in lines):
        return False
    try:
        return _follows_one_rule(lines, delimiter) or _quotes_are_needed(lines, delimiter)
    except csv.Error:
        return False


def _quotes_are_needed(lines: Iterable[str], delimiter: str) -> bool:
    """Whether all is valid CSV, and some cell can't do without quotes or a column has them throughout."""
    cell = re.compile(rf'("(?:[^"]++|"")*+"|[^"\n{delimiter}]*+)[\n{delimiter}]')
    valid_row = re.compile(f"(?:{cell.pattern})++")
    always_quoted: set[int] | None = None
    rows, width, is_needed = 0, 0, False
    for _, cells, written in quoted_records(lines, delimiter):
        width = width or max(2, len(cells))
        if not valid_row.fullmatch(written) or _are_strays(written, delimiter, width):
            return False
        is_needed |= len(cells) > 1 and any(re.search(f'["\n{delimiter}]', text) for text in cells)
        # A title and the header may be written in another way than the rows.
        if len(cells) > 1 and "".join(cells).strip() and (rows := rows + 1) > 1:
            quoted = {column for column, text in enumerate(cell.findall(written)) if text.startswith('"')}
            always_quoted = quoted if always_quoted is None else always_quoted & quoted
    return is_needed or (bool(always_quoted) and rows >= _ROWS_FOR_PROOF)


def _are_strays(written: str, delimiter: str, width: int) -> bool:
    """If each line of a record has the cells of a whole row, two stray quotes have paired up across them."""
    spanned = written.split("\n")[:-1]
    if len(spanned) == 1 or (written[0] == written[-2] == '"' and f'"{delimiter}"' in written):
        return False
    return all(line.count(delimiter) == width - 1 for line in spanned)


def _follows_one_rule(lines: Iterable[str], delimiter: str) -> bool:
    """Whether a CSV writer with one consistent rule for quoting would have written exactly these lines."""
    # A rule is a pattern that finds the cells to quote. Some writers also quote for a comma or semicolon.
    always = ""
    minimal = f'["\n{delimiter}]'
    rules = [always, minimal, *(f'["\n{delimiter}{marks}]' for marks in (",", ";", ",;"))]
    some_need_quotes = False
    quoted_marks: set[str] = set()
    plain_marks: set[str] = set()
    width = 0
    for _, cells, written in quoted_records(lines, delimiter):
        has_quote = '"' in written
        if has_quote or (always in rules and written.strip()):
            rules = [rule for rule in rules if written in _as_written(cells, delimiter, rule)]
            some_need_quotes |= any(re.search(minimal, cell) for cell in cells)
        width = width or max(2, len(cells))
        if not rules or _are_strays(written, delimiter, width):
            return False
        (quoted_marks if has_quote else plain_marks).update(re.findall("[,;]", written))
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
