"""Reads texts and their labels, as written, from tables."""

import logging
import math
from array import array
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from common.files.lines import LONGEST_LINE
from common.files.tables import TableStream, open_table
from common.runtime.errors import InputError
from recipes.bert.config import LabelOptions, TextOptions
from recipes.bert.formats.columns import Columns, find_columns, known_names
from recipes.bert.formats.glue import is_cola, is_qqp

log = logging.getLogger(__name__)

_SHARED_LABELS = 10_000


@dataclass
class Examples:
    """The plain rows of one set: one or two texts, and the label cells as they are written."""

    columns: Columns
    texts: list[list[str]] = field(default_factory=list)
    """Empty where the texts are streamed."""
    labels: list[list[Any]] = field(default_factory=list)
    """Each row's label cells."""
    lines: MutableSequence[int] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """What comes before each row's line number in a message."""
    semicolons: bool = False
    """Files are split by semicolons where the comma is the decimal sign."""
    cola: bool = False
    """CoLA is judged by Matthews' correlation, and not by accuracy."""

    def where(self, row: int) -> str:
        """A row's file and line, for a message."""
        return f"{self.places[row]} {self.lines[row]}"


class ExampleReader:
    """Streams one set's texts, and keeps only their labels and places."""

    def __init__(
        self,
        shards: list[Path],
        options: TextOptions,
        trained: Columns | None = None,
        *,
        may_be_unlabelled: bool = False,
        multi_label: bool = False,
        encoding: str | None = None,
    ) -> None:
        """Finds the columns. The first shard decides them for all.

        Args:
            shards: The set's tables, in order.
            options: The flags that name columns. Labels are read only if these are `LabelOptions`.
            trained: The training table's columns, when another set is read.
            may_be_unlabelled: Accept a table without labels, as a test set may be.
            multi_label: Accept an empty label cell.
            encoding: That of the files. None detects it.
        """
        wants_labels = isinstance(options, LabelOptions)
        self._opening = known_names(options, trained), options.header, encoding, not wants_labels
        self._first, self._others = open_table(shards[0], *self._opening), shards[1:]
        self._options, self._multi_label = options, multi_label
        table = self._first.sample
        columns = find_columns(table, options, trained)
        if may_be_unlabelled and not _has_labels(self._first, columns):
            columns = replace(columns, labels=[])
        elif wants_labels and not columns.labels:
            flags = "Name it with --label-column, or use samestep predict"
            raise InputError(f"{table.path}: there is no label among the columns {table.columns}. {flags}.")
        self.examples = Examples(
            columns, lines=array("q"), semicolons=table.delimiter == ";", cola=is_cola(table)
        )

    def whole_rows(self) -> tuple[list[str], Iterator[list[Any]]]:
        """The first shard's headings, and each of its rows with all cells."""
        return self._first.sample.headings, (cells for _, cells in self._first.rows())

    def texts(self) -> Iterator[list[str]]:
        """Yields each usable row's texts, and adds the rest of it to `examples`. Call this once."""
        examples = self.examples
        # Rows with the same label share one list, so that a million rows take little memory.
        shared: dict[str, list[Any]] = {}
        for place, line, texts, labels in self.rows():
            key = repr(labels)
            examples.labels.append(shared.get(key, labels))
            if len(shared) < _SHARED_LABELS:
                shared.setdefault(key, labels)
            examples.lines.append(line)
            examples.places.append(place)
            yield texts

    def rows(self) -> Iterator[tuple[str, int, list[str], list[Any]]]:
        """Each usable row's place, line, texts and label cells. It keeps nothing."""
        usable = 0
        for stream in chain([self._first], (open_table(path, *self._opening) for path in self._others)):
            table, columns = stream.sample, self.examples.columns
            text_at, label_at = ([*map(table.index, names)] for names in (columns.texts, columns.labels))
            place, first_problem, problems = f"{table.path}, {table.unit}", "", 0
            for line, row in stream:
                if isinstance(row, str):
                    first_problem, problems = first_problem or row, problems + 1
                    continue
                texts = ["" if row[index] is None else row[index] for index in text_at]
                labels = [row[index] for index in label_at]
                if problem := _problem_of(texts, labels, self._multi_label):
                    first_problem, problems = first_problem or f"{place} {line}: {problem}", problems + 1
                    continue
                usable += 1
                # JSON can hold half a surrogate pair, which no tokenizer takes.
                yield (
                    place,
                    line,
                    [str(text).encode(errors="replace").decode().strip() for text in texts],
                    labels,
                )
            if problems:
                if not usable:
                    raise InputError(first_problem)
                skip_or_refuse(first_problem, problems, self._options, forgiven=is_qqp(table))


def read_examples(
    shards: list[Path],
    options: TextOptions,
    trained: Columns | None = None,
    *,
    may_be_unlabelled: bool = False,
    multi_label: bool = False,
    encoding: str | None = None,
) -> Examples:
    """Reads one set's texts and labels into memory. The arguments are those of `ExampleReader`."""
    reader = ExampleReader(
        shards,
        options,
        trained,
        may_be_unlabelled=may_be_unlabelled,
        multi_label=multi_label,
        encoding=encoding,
    )
    return replace(reader.examples, texts=list(reader.texts()))


def _problem_of(texts: list[Any], labels: list[Any], multi_label: bool) -> str | None:
    for text in texts:
        if isinstance(text, (list, dict, bytes)):
            return "the text is not a string."
        if isinstance(text, str) and len(text) > LONGEST_LINE:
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


def _has_labels(stream: TableStream, columns: Columns) -> bool:
    """Test sets often keep the column, and leave it empty or at -1."""
    places = [stream.sample.index(name) for name in columns.labels]
    cells = (row[place] for _, row in stream if not isinstance(row, str) for place in places)
    return bool(places) and not all(_is_missing(cell) or str(cell).strip() == "-1" for cell in cells)


def skip_or_refuse(first_problem: str, count: int, options: TextOptions, forgiven: bool = False) -> None:
    """Raises for a file's bad rows, or with --skip-bad-rows counts them in a warning."""
    if not isinstance(options, LabelOptions):
        raise InputError(first_problem)
    if not (options.skip_bad_rows or forgiven):
        raise InputError(f"{first_problem} --skip-bad-rows leaves out such rows ({count} in this file).")
    log.warning("left out %d bad rows; the first is %s", count, first_problem)
