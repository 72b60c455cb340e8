"""Finds which of a table's columns name an image, its label or labels, and its split."""

import re
from dataclasses import dataclass
from typing import Any

from common.files.header import column_name
from common.files.labels import label_name, listed_labels
from common.files.tables import Table
from common.runtime.errors import InputError
from recipes.imagenet.config import LabelOptions
from recipes.imagenet.formats.labelled import PLAIN_TABLE
from recipes.imagenet.index import ENDINGS

# Of several, the earliest counts.
_FILES = ["file_name", "filename", "file", "path", "filepath", "filepaths", "file_path", "image_path"]
_FILES += ["image", "img", "image_name", "image_id", "imageid", "image_index", "id_code", "id", "name"]
_LABELS = ("label", "labels", "class", "class_name", "category", "target", "tags", "finding_labels")
_SPLITS = ("split", "set", "subset", "data_set", "partition", "is_valid")
_SWITCHES = {"0": False, "1": True, "false": False, "true": True}


@dataclass(frozen=True)
class Columns:
    """Positions in a table's rows."""

    file: int
    labels: dict[str, int]
    """By name: one column, or one of 0 and 1 for each class. A test table may have none."""
    split: int | None
    is_sure: bool
    """Whether a flag or a usual name has chosen the label, and not only its being the one column left."""
    separator: str | None
    """Between the labels of one cell, if the table has several in any."""

    def labels_in(self, cells: list[Any]) -> list[str] | None:
        """A row's labels. None where the one that it needs is missing."""
        if len(self.labels) > 1:
            switches = {
                name: _SWITCHES.get(label_name(str(cells[at] or 0))) for name, at in self.labels.items()
            }
            return None if None in switches.values() else [name for name, is_on in switches.items() if is_on]
        cell = next((cells[at] for at in self.labels.values()), None)
        if isinstance(cell, list):
            return [label_name(str(item)) for item in cell]
        if cell is not None and self.separator:
            return listed_labels(str(cell), self.separator)
        return [name] if cell is not None and (name := label_name(str(cell))) not in ("", "nan") else None


def known_names(options: LabelOptions) -> list[str]:
    """The names by which a header is recognised."""
    given = [options.file_column or "", *(options.label_column or "").split(",")]
    return [*_FILES, *_LABELS, *_SPLITS, *(name for name in given if name and not name.isdecimal())]


def find_columns(table: Table, options: LabelOptions, needs_labels: bool) -> Columns:
    """Flags decide, then names, then the look of the cells."""
    names = table.columns
    cells = {
        name: [row[at] for row in table.rows if row[at] not in (None, "")] for at, name in enumerate(names)
    }
    with_endings = [name for name in names if cells[name] and all(map(_has_ending, cells[name]))]
    by_name = [name for name in _FILES if name in names]
    choices = [name for name in by_name if name in with_endings] + with_endings + by_name
    if not (file := options.file_column or next(iter(choices), None if table.has_header else "1")):
        raise InputError(
            f"{table.path}: can't tell which of {names} names the images. Give --file-column.\n{PLAIN_TABLE}"
        )
    split = next((name for name in _SPLITS if name in names), None)
    others = [name for name in names if name not in (names[table.index(file)], split, *with_endings)]

    labels = (
        options.label_column.split(",") if options.label_column else [n for n in _LABELS if n in others][:1]
    )
    is_sure = bool(labels)
    if not needs_labels and not all(name.isdecimal() or column_name(name) in names for name in labels):
        labels = []
    elif not labels:
        others = [name for name in others if not re.fullmatch(r"(.*_)?(id|index)|unnamed:.*", name)]
        are_switches = all(label_name(str(cell)) in _SWITCHES for name in others for cell in cells[name])
        labels = others if len(others) == 1 or are_switches else []
    if needs_labels and not labels:
        raise InputError(
            f"{table.path}: can't tell which of {names} is the label. Give --label-column.\n{PLAIN_TABLE}"
        )

    places = {names[table.index(name)]: table.index(name) for name in labels}
    written = [cell for name in places for cell in cells[name] if isinstance(cell, str)]
    is_listed = any("|" in cell or re.fullmatch(r"\[.*\]", cell) for cell in written)
    separator = options.label_separator or (("|," if "[" in "".join(written) else "|") if is_listed else None)
    return Columns(table.index(file), places, table.index(split) if split else None, is_sure, separator)


def _has_ending(cell: Any) -> bool:
    return str(cell).strip().lower().endswith(ENDINGS)
