"""Reads texts and their labels, as written, from tables."""

import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.files.lines import LONGEST_LINE
from common.files.tables import Table, read_table
from common.runtime.errors import InputError
from recipes.bert.config import LabelOptions, TextOptions
from recipes.bert.formats.columns import Columns, find_columns, is_cola, is_qqp, known_names

log = logging.getLogger(__name__)


@dataclass
class Examples:
    columns: Columns
    texts: list[list[str]] = field(default_factory=list)
    labels: list[list[Any]] = field(default_factory=list)
    """Each row's label cells."""
    lines: list[int] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """What comes before each row's line number in a message."""
    semicolons: bool = False
    """Files are split by semicolons where the comma is the decimal sign."""
    cola: bool = False

    def where(self, row: int) -> str:
        return f"{self.places[row]} {self.lines[row]}"


def read_examples(
    shards: list[Path],
    options: TextOptions,
    trained: Columns | None = None,
    *,
    may_be_unlabelled: bool = False,
    multi_label: bool = False,
) -> Examples:
    """Without LabelOptions, or where `may_be_unlabelled` and they are missing, no labels are read."""
    examples = None
    for path in shards:
        table = read_table(path, known_names(options, trained), options.header, allow_misshapen=True)
        if examples is None:
            columns = find_columns(table, options, trained)
            if may_be_unlabelled and not _has_labels(table, columns):
                columns = replace(columns, labels=[])
            elif isinstance(options, LabelOptions) and not columns.labels:
                flags = "Name it with --label-column, or use samestep predict"
                raise InputError(f"{path}: there is no label among the columns {table.columns}. {flags}.")
            examples = Examples(columns, semicolons=table.delimiter == ";", cola=is_cola(table))
        texts, labels = ([table.index(name) for name in names] for names in (columns.texts, columns.labels))
        problems, place = table.misshapen, f"{path}, {table.unit}"
        for row, line in zip(table.rows, table.lines, strict=True):
            if any(isinstance(row[i], list | dict | bytes | None) for i in texts):
                problems.append(f"{place} {line}: the text is missing, or is not a string.")
            elif any(len(str(row[i])) > LONGEST_LINE for i in texts):
                problems.append(f"{place} {line}: the text has over {LONGEST_LINE:,} characters.")
            elif labels and all(_is_missing(row[i]) for i in texts):
                problems.append(f"{place} {line}: the text is missing.")
            elif any(_is_missing(row[i]) and not (multi_label and row[i] == "") for i in labels):
                problems.append(f"{place} {line}: the label is missing.")
            else:
                # JSON can hold half a surrogate pair, which no tokenizer takes.
                examples.texts.append([str(row[i]).encode(errors="replace").decode().strip() for i in texts])
                examples.labels.append([row[i] for i in labels])
                examples.lines.append(line)
                examples.places.append(place)
        # QQP's first release has some lines broken in two.
        _skip_or_refuse(problems, options, forgiven=is_qqp(table), usable=len(examples.texts))
    assert examples
    return examples


def _is_missing(cell: Any) -> bool:
    return (
        cell is None
        or (isinstance(cell, float) and math.isnan(cell))
        or (isinstance(cell, str) and not cell.strip())
    )


def _has_labels(table: Table, columns: Columns) -> bool:
    """Test sets often keep the column, and leave it empty or at -1."""
    cells = [cell for name in columns.labels for cell in table.column(name)]
    return not all(_is_missing(cell) or str(cell).strip() == "-1" for cell in cells)


def _skip_or_refuse(problems: list[str], options: TextOptions, forgiven: bool, usable: int) -> None:
    if not problems:
        return
    if not isinstance(options, LabelOptions) or not usable:
        raise InputError(problems[0])
    if not (options.skip_bad_rows or forgiven):
        raise InputError(
            f"{problems[0]} --skip-bad-rows leaves out such rows ({len(problems)} in this file)."
        )
    log.warning("left out %d bad rows; the first is %s", len(problems), problems[0])
