"""What a saved translator needs beside transformers' own files."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from common.runtime.errors import InputError
from common.runtime.runs import read_typed_record, write_record
from recipes.translation.config import Direction, Search

FILE = "translator.json"


@dataclass(frozen=True)
class Card:
    directions: list[Direction]
    prefixes: list[str]
    """For each direction, what goes before a source."""
    max_length: int
    beams: int = 4
    length_penalty: float = 1.0

    def prefix(self, direction: Direction) -> str:
        if direction not in self.directions:
            raise InputError(f"the model translates {self.described}, and not {' to '.join(direction)}")
        return self.prefixes[self.directions.index(direction)]

    @property
    def described(self) -> str:
        return ", ".join(" to ".join(direction) for direction in self.directions)

    def searching(self, search: Search) -> Self:
        """With the flags that were given."""
        penalty = self.length_penalty if search.length_penalty is None else search.length_penalty
        return replace(self, beams=search.beams or self.beams, length_penalty=penalty)

    def save(self, folder: Path) -> None:
        write_record(folder / FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return read_typed_record(folder / FILE, cls)
