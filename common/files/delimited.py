"""Splits CSV and TSV text into cells, working out the delimiter."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path

from common.files.quoting import Row, allow_long_cells, is_quoted_table, literal_rows, quoted_rows

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**20


def split_rows(text: str, path: Path, usual: str) -> tuple[list[Row], str]:
    """The rows that aren't blank, and the delimiter: `usual`, unless another fits the file better."""
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to state the delimiter.
        delimiter = declared[1]
        text = text[declared.end() - 1 :]  # The line end stays, so that line numbers hold.
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate, usual))
    if delimiter == "\t" and not is_quoted_table(text, path):
        return list(literal_rows(text)), delimiter
    return list(quoted_rows(text, delimiter, path)), delimiter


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
