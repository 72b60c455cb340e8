"""Text files that may be too large for memory, a line at a time."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from common.files.text import encoding_of, opened
from common.runtime.errors import InputError

LONGEST_LINE = 1_000_000
_SAMPLE_BYTES = 2**22


def read_lines(path: Path) -> Iterator[str]:
    """The lines of what `read_text` would give, except that the first 4 MiB decide the encoding."""
    with opened(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        encoding = encoding_of(sample, path, is_whole=len(sample) < _SAMPLE_BYTES)
        line_end = "\n" if "\n" in sample.decode(encoding, "ignore") else "\r"
        file.seek(0)
        # A bad byte becomes a lone surrogate, so that its line can be named.
        text = io.TextIOWrapper(file, encoding, "surrogateescape", line_end)  # type: ignore[type-var]
        try:
            for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 2), ""), 1):
                if line == "\x1a":  # How DOS tools end a file.
                    return
                line = line.rstrip("\r\n\x1a").lstrip("\ufeff")
                if len(line) > LONGEST_LINE:
                    raise InputError(f"{path}, line {number}: over {LONGEST_LINE:,} characters")
                if fault := re.search("[\0\udc80-\udcff]", line):
                    raise InputError(
                        f"{path}, line {number}: byte {ord(fault[0]) & 0xFF:#04x} is not {encoding.upper()}."
                        " The file is damaged or in another encoding; save it as UTF-8."
                    )
                yield line
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not valid {encoding.upper()}: {error.reason}") from None


def delimited_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. Quotes are part of the text, unless a spreadsheet has written them."""
    if not _is_from_spreadsheet(path, delimiter):
        return enumerate((line.split(delimiter) for line in read_lines(path)), 1)
    return ((number, cells) for number, cells, _ in _quoted_rows(path, delimiter))


def _quoted_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    """Also gives each row as it is written."""
    written: list[str] = []

    def lines() -> Iterator[str]:
        for line in read_lines(path):
            written.append(line.replace("\r", " ") + "\n")
            yield written[-1]

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    reader = csv.reader(lines(), delimiter=delimiter, strict=True)
    for cells in reader:
        yield reader.line_num, cells, "".join(written)
        written.clear()


def _is_from_spreadsheet(path: Path, delimiter: str) -> bool:
    """It quotes all cells, or just those that need it. So writing the cells again must give the file."""
    rules = ["", *(f'["\n{delimiter}{more}]' for more in ("", ",", ";", ",;"))]
    needs_quotes, some_need_them, width = rules[1], False, 0
    # Some also quote for a comma or semicolon. That shows only if no plain row has one.
    quoted_marks, plain_marks = set[str](), set[str]()
    try:
        for _, cells, written in _quoted_rows(path, delimiter):
            if '"' in written or ("" in rules and written.strip()):
                rules = [rule for rule in rules if written in _spellings(cells, delimiter, rule)]
                some_need_them |= any(re.search(needs_quotes, cell) for cell in cells)
            (quoted_marks if '"' in written else plain_marks).update(re.findall("[,;]", written))
            # If each line has the cells of a whole row, two stray quotes have paired up across them.
            width, lines = width or max(2, len(cells)), written.split("\n")[:-1]
            if not rules or (len(lines) > 1 and all(line.count(delimiter) == width - 1 for line in lines)):
                return False
    except csv.Error:
        return False
    is_for_marks = rules[0] != needs_quotes and not quoted_marks & plain_marks
    return "" in rules or some_need_them or is_for_marks


def _spellings(cells: list[str], delimiter: str, quoted_if: str) -> Iterator[str]:
    """Writers that quote every text differ on whether an empty cell or a number is one."""
    quoted = ['"' + cell.replace('"', '""') + '"' if re.search(quoted_if, cell) else cell for cell in cells]
    for bare in ("(?!)", "", r"[\d.]*"):
        pairs = zip(cells, quoted, strict=True)
        yield delimiter.join(cell if re.fullmatch(bare, cell) else spelt for cell, spelt in pairs) + "\n"
