"""Finds a table's text and label columns where they are obvious, as in all nine GLUE tasks."""

import math
from dataclasses import dataclass
from typing import Any

from common.files.header import column_name, is_number
from common.files.tables import Table
from common.runtime.errors import InputError
from recipes.bert.config import LabelOptions, TextOptions
from recipes.bert.formats.glue import is_cola, is_mrpc

PLAIN_TABLE = "Any data can be given as a train.csv like this:\n  text,label\n  Where is my parcel?,delivery"
_PAIRS = (
    ("sentence1", "sentence2"),  # MNLI, RTE, STS-B, WNLI
    ("#1_string", "#2_string"),  # MRPC
    ("question1", "question2"),  # QQP
    ("question", "sentence"),  # QNLI
    ("premise", "hypothesis"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    *(("title", body) for body in ("text", "description", "content", "body")),
    ("question", "passage"),
    ("question", "answer"),
)
# Names in an earlier group win. Two from one group are a tie, which the user must break.
_TEXTS = (
    ("text", "sentence"),
    ("review", "content", "comment", "comment_text", "message", "tweet", "utterance"),
)
_LABELS = (
    ("gold_label",),
    ("label", "labels", "is_duplicate"),
    ("target", "category", "class", "class_index", "intent", "sentiment", "score", "rating", "topic", "tags"),
)
_IDS = ("id", "idx", "index", "uid", "guid", "unnamed:_0")
_SAMPLE_ROWS = 2000
_TEXT_FLAGS = "Name them with --text-column, and for pairs --pair-column."


@dataclass(frozen=True)
class Columns:
    """The names of a table's one or two text columns, and of its label columns."""

    texts: list[str]
    labels: list[str]
    width: int | None = None
    """Of a table without a header. Its column numbers hold only for another such table."""

    def fit(self, table: Table) -> bool:
        """Whether another table has these text columns too."""
        if self.width:
            return not table.has_header and len(table.columns) == self.width
        return all(name in table.columns for name in self.texts)


def known_names(options: TextOptions, trained: Columns | None) -> set[str]:
    """The names by which a header is recognised."""
    label_columns = options.label_column if isinstance(options, LabelOptions) else None
    given = [options.text_column, options.pair_column, *(label_columns or "").split(",")]
    given += trained.texts + trained.labels if trained else []
    usual = {name for group in (*_PAIRS, *_TEXTS, *_LABELS, _IDS) for name in group}
    return usual | {name for name in given if name and not name.isdecimal()}


def find_columns(table: Table, options: TextOptions, trained: Columns | None = None) -> Columns:
    """Flags decide, then the columns that were `trained` on, then names, then the look of the cells.

    Only the training table must have labels.
    """
    # A dev or test table usually has the training table's columns, and then needs no guessing.
    alike = trained if trained and trained.fit(table) else None
    labels = _given_labels(table, options)
    if not labels and alike and all(name in table.columns for name in alike.labels):
        labels = alike.labels
    if not labels and isinstance(options, LabelOptions):
        labels = _labels_by_name(table)
    texts = _given_texts(table, options) or (alike.texts if alike else _find_texts(table, labels))
    if not labels and isinstance(options, LabelOptions) and not alike:
        labels = _labels_by_look(table, texts, required=not trained)
    if both := set(texts) & set(labels):
        raise InputError(f"{table.path}: column {both.pop()!r} can't be both a text and a label")
    if trained and len(texts) != len(trained.texts):
        wanted = "pairs of texts" if len(trained.texts) == 2 else "single texts"
        raise InputError(
            f"{table.path} has the text columns {texts}, but training was on {wanted}. {_TEXT_FLAGS}"
        )
    return Columns(texts, labels, None if table.has_header else len(table.columns))


def _given_texts(table: Table, options: TextOptions) -> list[str]:
    if options.pair_column and not options.text_column:
        raise InputError("--pair-column needs --text-column too")
    return [_named(table, name) for name in (options.text_column, options.pair_column) if name]


def _given_labels(table: Table, options: TextOptions) -> list[str]:
    if not isinstance(options, LabelOptions) or not options.label_column:
        return []
    whole = column_name(options.label_column) in table.columns
    names = [options.label_column] if whole else options.label_column.split(",")
    return [_named(table, name) for name in names]


def _named(table: Table, column: str) -> str:
    """The column's name, or its number if another column has the same name."""
    index = table.index(column)
    name = table.columns[index]
    return name if table.columns.count(name) == 1 else str(index + 1)


def _labels_by_name(table: Table) -> list[str]:
    if is_cola(table):
        return ["2"]
    if is_mrpc(table):
        return ["quality"]
    return _first_group(table, _LABELS, [], "label", "Name it with --label-column.")


def _find_texts(table: Table, labels: list[str]) -> list[str]:
    if is_cola(table):
        return ["4"]
    others = [name for name in table.columns if name not in labels and name not in _IDS]
    if pair := next((pair for pair in _PAIRS if set(pair) <= set(others)), None):
        return list(pair)
    if named := _first_group(table, _TEXTS, labels, "text", _TEXT_FLAGS):
        return named
    written = [name for name in others if not all(map(is_number, _sample(table, name)))]
    prose = [name for name in written if _is_prose(_sample(table, name))] or written
    if len(prose) == 1 or (len(prose) == 2 and len(table.columns) == 3 and not table.has_header):
        return prose
    raise InputError(
        f"{table.path}: can't tell which of the columns {table.columns} hold the text. {_TEXT_FLAGS}"
        f"\n{PLAIN_TABLE}"
    )


def _labels_by_look(table: Table, texts: list[str], required: bool) -> list[str]:
    """The one column that is neither a text nor an id, or several that hold only 0 and 1."""
    others = [name for name in table.columns if name not in texts and not _is_id(name, _sample(table, name))]
    if len(others) == 1 or (others and all(set(_sample(table, name)) <= {"0", "1"} for name in others)):
        return others
    if required:
        raise InputError(
            f"{table.path}: can't tell which of {table.columns} is the label. Name it with --label-column."
            f"\n{PLAIN_TABLE}"
        )
    return []


def _first_group(
    table: Table, groups: tuple[tuple[str, ...], ...], taken: list[str], what: str, hint: str
) -> list[str]:
    """The one column that is named in the earliest group with a match, leaving out those `taken`."""
    for group in groups:
        found = [name for name in table.columns if name in group and name not in taken]
        if len(found) > 1:
            raise InputError(f"{table.path}: any of the columns {found} could be the {what}. {hint}")
        if found:
            return found
    return []


def _sample(table: Table, column: str) -> list[str]:
    """Filled cells from all over a column, as text."""
    index = table.index(column)
    stride = math.ceil(len(table.rows) / _SAMPLE_ROWS)
    cells: list[Any] = [row[index] for row in table.rows[::stride]]
    return [text for cell in cells if cell is not None and (text := str(cell).strip())]


def _is_prose(cells: list[str]) -> bool:
    """Whether most cells differ, and most have several words."""
    # Chinese and Japanese are written without spaces.
    worded = sum(" " in cell or not cell.isascii() for cell in cells)
    return 2 * len(set(cells)) > len(cells) and 2 * worded > len(cells)


def _is_id(name: str, cells: list[str]) -> bool:
    all_differ = len(set(cells)) == len(cells) and not any("." in cell or "," in cell for cell in cells)
    return name in _IDS or name.endswith("_id") or (all_differ and (len(cells) > 10 or not cells))
