"""What a model must remember of its training data, to read other data in the same way."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from common.files.atomic import write_json
from common.runtime.errors import InputError
from recipes.bert.formats.columns import Columns
from recipes.bert.labels import Labels

_FILE = "schema.json"


@dataclass(frozen=True)
class Schema:
    columns: Columns
    labels: Labels
    max_length: int
    metric: str
    """The one that this task is usually judged by."""

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, self)

    @staticmethod
    def load(folder: Path) -> "Schema":
        try:
            return msgspec.json.decode((folder / _FILE).read_bytes(), type=Schema)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"{folder / _FILE} is missing or damaged: {error}") from None
