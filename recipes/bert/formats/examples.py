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
from recipes.bert.formats.columns import Columns, find_columns, known_names
from recipes.bert.formats.glue import is_cola, is_qqp

log = logging.getLogger(__name__)


@dataclass
class Examples:
    """The plain rows of one set: one or two texts, and the label cells as they are written."""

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
    """CoLA is judged by Matthews' correlation, and not by accuracy."""

    def where(self, row: int) -> str:
        """A row's file and line, for a message."""
        return f"{self.places[row]} {self.lines[row]}"


def read_examples(
    shards: list[Path],
    options: TextOptions,
    trained: Columns | None = None,
    *,
    may_be_unlabelled: bool = False,
    multi_label: bool = False,
    encoding: str | None = None,
) -> Examples:
    """Reads one set's texts and labels into memory.

    Args:
        shards: The set's tables, in order.
        options: The flags that name columns. Labels are read only if these are `LabelOptions`.
        trained: The training table's columns, when another set is read.
        may_be_unlabelled: Accept a table without labels, as a test set may be.
        multi_label: Accept an empty label cell.
        encoding: That of the files. None detects it.
    """
    known = known_names(options, trained)
    examples = None
    for path in shards:
        table = read_table(path, known, options.header, allow_misshapen=True, encoding=encoding)
        if examples is None:  # The first shard decides the columns for all.
            columns = find_columns(table, options, trained)
            if may_be_unlabelled and not _has_labels(table, columns):
                columns = replace(columns, labels=[])
            elif isinstance(options, LabelOptions) and not columns.labels:
                flags = "Name it with --label-column, or use samestep predict"
                raise InputError(f"{path}: there is no label among the columns {table.columns}. {flags}.")
            examples = Examples(columns, semicolons=table.delimiter == ";", cola=is_cola(table))
        problems = table.misshapen + _add_rows(examples, table, multi_label)
        _skip_or_refuse(problems, options, forgiven=is_qqp(table), usable=len(examples.texts))
    assert examples
    return examples


def _add_rows(examples: Examples, table: Table, multi_label: bool) -> list[str]:
    """Appends the table's usable rows, and returns a message for each of the others."""
    text_at = [table.index(name) for name in examples.columns.texts]
    label_at = [table.index(name) for name in examples.columns.labels]
    place = f"{table.path}, {table.unit}"
    problems = []
    for row, line in zip(table.rows, table.lines, strict=True):
        texts = [row[index] for index in text_at]
        labels = [row[index] for index in label_at]
        if problem := _problem_of(texts, labels, multi_label):
            problems.append(f"{place} {line}: {problem}")
            continue
        # JSON can hold half a surrogate pair, which no tokenizer takes.
        examples.texts.append([str(text).encode(errors="replace").decode().strip() for text in texts])
        examples.labels.append(labels)
        examples.lines.append(line)
        examples.places.append(place)
    return problems


def _problem_of(texts: list[Any], labels: list[Any], multi_label: bool) -> str | None:
    if any(isinstance(text, list | dict | bytes | None) for text in texts):
        return "the text is missing, or is not a string."
    if any(len(str(text)) > LONGEST_LINE for text in texts):
        return f"the text has over {LONGEST_LINE:,} characters."
    # Without labels an empty text stays, so that predictions line up with the input.
    if labels and all(map(_is_missing, texts)):
        return "the text is missing."
    # In multi-label data, an empty cell says that no label applies.
    if any(_is_missing(label) and not (multi_label and label == "") for label in labels):
        return "the label is missing."
    return None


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
