"""Splits CSV and TSV text into cells, working out the delimiter."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from common.files.quoting import Row, allow_long_cells, is_quoted, quoted_rows
from common.files.text import split_lines

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**20


class DelimitedRows:
    """The rows of a text, blank ones too. Each iteration goes through `lines` anew."""

    def __init__(self, lines: Iterable[str], path: Path, usual: str) -> None:
        """The delimiter is `usual`, unless another fits the file better."""
        self._lines, self._path, sample = lines, path, io.StringIO()
        for line in lines:
            sample.write(f"{line}\n")
            if sample.tell() > _SAMPLE_CHARACTERS:
                break
        text = sample.getvalue()
        self._declared = re.match(r'"?sep=(.)"?\n', text)  # Excel's way to state the delimiter.
        if self._declared:
            self.delimiter = self._declared[1]
        else:
            self.delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate, usual))
        self._has_quoting = self.delimiter != "\t" or is_quoted(lines, "\t")

    def __iter__(self) -> Iterator[Row]:
        lines = iter(self._lines)
        if self._declared:
            # An empty line takes its place, so that line numbers hold.
            lines = chain([""], islice(lines, 1, None))
        if self._has_quoting:
            return quoted_rows(lines, self.delimiter, self._path)
        return (Row(number, line.split("\t") if line else []) for number, line in enumerate(lines, 1))


def split_rows(text: str, path: Path, usual: str) -> tuple[list[Row], str]:
    """The `DelimitedRows` of a text in memory that aren't blank, and the delimiter."""
    rows = DelimitedRows(split_lines(text), path, usual)
    return [row for row in rows if "".join(row.cells).strip()], rows.delimiter


def _fit(text: str, delimiter: str, usual: str) -> float:
    """The fraction of the first rows that this delimiter splits into the same number of cells."""
    allow_long_cells()
    sample = text[:_SAMPLE_CHARACTERS].replace("\r", " ")
    quote_characters = ('"', None) if delimiter == "\t" else ('"',)
    fraction = 0.0
    for quote in quote_characters:
        reader = csv.reader(io.StringIO(sample), delimiter=delimiter, quotechar=quote)
        widths = [len(cells) for cells in islice(reader, _SAMPLE_ROWS) if "".join(cells).strip()]
        width, count = Counter(widths).most_common(1)[0] if widths else (1, 0)
        # Some row at the top, the header if there is one, must split too. Else these are a text's commas.
        if width > 1 and width in widths[:10]:
            fraction = max(fraction, count / len(widths))
    # The delimiter that the file's name promises wins a tie, and another must fit most rows to count.
    if delimiter == usual:
        return fraction + 0.001
    return fraction if fraction > 0.6 else 0.0
