"""Predictions as a file of the kind that its name asks for."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.files.atomic import write_json_lines, write_text


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """CSV or TSV, where a list becomes `a|b`; under any other name, JSON Lines."""
    delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    if delimiter is None:
        write_json_lines(path, rows)
        return
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(
        ["|".join(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows
    )
    write_text(path, text.getvalue())
