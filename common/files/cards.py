"""Saves and loads what a model needs beside its weights, such as its class names and its preprocessing."""

from pathlib import Path
from typing import ClassVar, Self

import msgspec

from common.files.atomic import write_json
from common.runtime.errors import InputError
from common.runtime.runs import read_typed_record, write_record


class ModelCard:
    """Gives a dataclass `save` and `load`, as a JSON file in the model's folder."""

    file_name: ClassVar[str]
    is_versioned: ClassVar[bool] = True
    """Whether the file has the key "format", by which a release refuses the files of a later one."""

    def save(self, folder: Path) -> None:
        """Writes the card into `folder`, atomically."""
        write = write_record if self.is_versioned else write_json
        write(folder / self.file_name, msgspec.to_builtins(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads the card in `folder`, and checks its values against the fields' types."""
        path = folder / cls.file_name
        if cls.is_versioned:
            return read_typed_record(path, cls)
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from None
