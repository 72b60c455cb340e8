"""Formats whose rows name their own cells: JSON Lines, JSON arrays and Parquet."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.files.lines import LONGEST_ROW, Lines
from common.files.text import check_inflation, leading_text, read_text
from common.runtime.errors import InputError

Record = tuple[int, dict[str, Any]]
"""A row's number from 1, and its cells by name."""

_PARQUET_ROWS = 256


class JsonRecords:
    """The objects of a file, by line or as one array. Only an array is held in memory."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self._path = path
        self._values: Iterable[Any]
        if leading_text(path).lstrip().startswith("["):
            self.unit, self._values = "item", parsed_json(read_text(path, encoding), path)
        else:
            self.unit, self._values = "line", Lines(path, encoding, LONGEST_ROW)

    def __iter__(self) -> Iterator[Record]:
        for number, value in enumerate(self._values, 1):
            if self.unit == "line":
                if not value.strip():
                    continue
                value = parsed_json(value, self._path, number)
            if not isinstance(value, dict):
                raise InputError(f"{self._path}, {self.unit} {number}: expected a JSON object")
            yield number, value


def parsed_json(text: str, path: Path, line: int = 1) -> Any:
    """`line` is where the text begins in its file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {line}: not usable JSON ({error})") from None


class ParquetRecords:
    """The rows of a Parquet file, a few at a time."""

    unit = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self.schema = file.schema_arrow
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_inflation(path, sum(group.total_byte_size for group in groups), path.stat().st_size)

    def __iter__(self) -> Iterator[Record]:
        with self._opened() as file:
            batches = file.iter_batches(_PARQUET_ROWS, use_threads=False)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow.parquet  # Slow to import, and most runs don't need it.

        try:
            # With a buffer, it reads page by page, and not a whole group of rows.
            with pyarrow.parquet.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{self._path} is not readable as Parquet: {error}") from None
