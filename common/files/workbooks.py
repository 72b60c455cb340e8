"""Excel's .xlsx files, as rows of text. A formula gives the value that was last computed for it."""

import datetime
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from common.files.quoting import Row
from common.files.text import check_inflation
from common.runtime.errors import Ending, InputError

log = logging.getLogger(__name__)


class Sheet:
    """A workbook's first visible sheet that has content. Each iteration reads its rows anew."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _opened(path) as workbook:
            visible = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
            filled = [sheet.title for sheet in visible if any("".join(row.cells) for row in _rows(sheet))]
        if not filled:
            raise InputError(f"{path} has no rows")
        if len(filled) > 1:
            log.warning("%s: only the first sheet, %r, is read, and not %s", path, filled[0], filled[1:])
        self._title = filled[0]

    def __iter__(self) -> Iterator[Row]:
        with _opened(self._path) as workbook:
            yield from _rows(workbook[self._title])


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl  # Slow to import, and most runs don't need it.

    try:
        with zipfile.ZipFile(path) as archive:
            check_inflation(path, sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        # It warns of every style and extension that it does not know.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(workbook):
            yield workbook
    except (Ending, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise InputError(
            f"{path} is not readable as a workbook ({error}). Save it as .xlsx or CSV."
        ) from None


def _rows(sheet: Any) -> Iterator[Row]:
    """Without the empty cells at a row's end."""
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield Row(number, cells)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    # That is how Excel stores a carriage return.
    return "" if value is None else str(value).replace("_x000D_", "")
