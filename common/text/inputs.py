"""The one reader of what `samestep predict` gets in a text recipe: a table's rows, or another file's lines.

A file is a table if its name says so, or if a table's flag is given. Empty rows and lines count, so that the
output lines up with the input.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from common.files import Field, Rows, is_number, read_lines, table_format
from common.formats.parallel.pairs import best_labels, is_bilingual, sentences_in
from common.formats.texts import TextColumns, text_rows
from common.runtime import InputError, counted
from common.settings.unused import is_given, refuse_given
from common.training import Input, predict_file
from common.world import World

Predictor = Callable[[list[Any]], Sequence[dict[str, Any]]]

_TABLE_FLAGS = ("text_column", "pair_column", "source_column", "header", "delimiter", "quotes", "sheet")
_UNUSED_BY_FORMAT = {
    "json": ("header", "delimiter", "quotes", "sheet"),
    "parquet": ("header", "delimiter", "quotes", "sheet", "encoding"),
    "excel": ("delimiter", "quotes", "encoding"),
}


def predict_texts(
    config: Any, predictor: Predictor, world: World, trained: TextColumns, classes: Sequence[str] = ()
) -> None:
    """The predictor gets texts, or pairs if the model was `trained` on those."""
    options = _as_table(config)
    rows = options and text_rows([config.input], options, trained, "unread")
    given = _Given(config, ["text", "pair"][: len(trained.texts)], rows, trained_width=trained.width)
    predict_file(config, given.read, predictor, world, headings=given.headings, classes=classes)


def predict_sources(config: Any, predictor: Predictor, world: World, language: str) -> None:
    """For a translator from `language`. An output that is not named as a table gets a translation a line."""
    if is_bilingual(config.input) and not table_format(config.input):
        raise InputError(f"{config.input} has two languages, but --input takes a table or a source a line")
    if as_text := config.output.suffix.lower() not in (".jsonl", ".csv", ".tsv"):
        refuse_given(config, ["keep_columns"], "--output is no .jsonl, .csv or .tsv file")
    names = (lambda name: bool(best_labels([name], language)), "source src", "text sentence")
    source = Field("source", names, fits=bool, is_text=False)
    options = _as_table(config)
    rows = options and Rows([config.input], [source], options, keep_empty=True)
    given = _Given(config, ["source"], rows, are_lines_aligned=True)
    predict_file(config, given.read, predictor, world, headings=given.headings, as_text=as_text)


def _as_table(config: Any) -> Any:
    """The flags by which to read the input as a table, or None if it is none."""
    given = [name for name in _TABLE_FLAGS if is_given(config, name)]
    if table_format(config.input) or (given and config.input.suffix == ".txt"):
        return config
    # A name such as news.en says nothing of the cells, and a tab is the one mark that no sentence has.
    return replace(config, delimiter=config.delimiter or "tab") if given else None


@dataclass(frozen=True)
class _Given:
    """The input, whose texts are the fields `sides` of a table's `rows`, or else its lines."""

    config: Any
    sides: list[str]
    rows: Rows | None
    are_lines_aligned: bool = False
    """As in parallel text, where a line needs no number, and may be a segment of WMT's SGML."""
    trained_width: int | None = None
    """That of the training data's table, if it had no header."""

    def __post_init__(self) -> None:
        refuse_given(self.config, ["include", "exclude"], "--input is one file")
        if self.rows:
            unused = _UNUSED_BY_FORMAT.get(self.rows.table.format or "", ["sheet"])
            refuse_given(self.config, unused, f"{self.config.input.name} is read as {self.rows.table.format}")
            self._check_whole_texts(self.rows)
        else:
            refuse_given(self.config, ["skip_bad_rows"], f"{self.config.input.name} is read line by line")

    def _check_whole_texts(self, rows: Rows) -> None:
        """Without a header, a list of texts that have a comma each looks just like a table."""
        table, is_said = rows.table, any(is_given(self.config, f"{name}_column") for name in self.sides)
        if table.has_header or table.delimiter not in (",", ";", "|") or is_said or self.config.delimiter:
            return
        taken = {table.index(name) for names in rows.columns.names.values() for name in names}
        others = (cell for cells in table.head for at, cell in enumerate(cells) if at not in taken)
        # Training's own layout is known, unless a space follows the comma, as it does in prose.
        is_known = len(table.columns) == self.trained_width and not any(
            cell.startswith(" ") for cells in table.head for cell in cells[1:]
        )
        if not is_known and not all(is_number(cell.strip()) for cell in others if cell.strip()):
            raise InputError(
                f"{table.path}: can't tell whether {table.delimiter!r} parts columns or belongs to the text."
                f" Give --{self.sides[0]}-column for a column, or --delimiter tab to take each line whole."
            )

    @property
    def headings(self) -> Sequence[str]:
        return (self.rows.table.columns if self.rows else self.sides) if self.config.keep_columns else ()

    def read(self) -> Iterator[Input]:
        for texts, line, cells in self._of_rows(self.rows) if self.rows else self._of_lines():
            yield Input(texts if len(texts) > 1 else texts[0], line, cells)

    def _of_rows(self, rows: Rows) -> Iterator[Input]:
        for row in rows:
            cells = [row.values[side] for side in self.sides]
            if any(isinstance(cell, list | dict | bytes) for cell in cells):
                rows.reject(row, "the text is not a string")
            else:
                yield Input(["" if cell is None else str(cell) for cell in cells], row.line, row.cells)

    def _of_lines(self) -> Iterator[Input]:
        path, width = self.config.input, len(self.sides)
        lines = (sentences_in if self.are_lines_aligned else read_lines)(path, self.config.encoding)
        for number, line in enumerate(counted(lines, f"reading {path.name}"), 1):
            texts = line.split("\t") if width > 1 and line.strip() else [line] * width
            if len(texts) != width:
                raise InputError(f"{path}, line {number}: the model takes two texts with a tab between them")
            yield Input(texts, None if self.are_lines_aligned else number, texts)
