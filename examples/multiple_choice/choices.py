"""A row is a prompt with all its endings, so that no step or micro-batch parts them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common.files.tables import read_table
from common.runtime.errors import InputError


class Question(NamedTuple):
    prompt: str
    endings: list[str]
    label: int


def read_questions(path: Path, choices: int, encoding: str | None) -> list[Question]:
    table, questions = read_table(path, header="no", encoding=encoding), []
    for row, cells in enumerate(table.rows):
        if len(cells) < choices + 2 or cells[-1].strip() not in map(str, range(choices)):
            raise InputError(f"{table.where(row)}: expected a prompt, {choices} endings, and a number from 0")
        questions.append(Question(cells[-choices - 2], cells[-choices - 1 : -1], int(cells[-1])))
    return questions


@dataclass(frozen=True)
class Collator:
    """Gives the model's inputs by row, ending and token, and the labels."""

    tokenizer: Any
    max_length: int

    def __call__(self, rows: list[Question]) -> dict[str, Any]:
        pairs = [(row.prompt, ending) for row in rows for ending in row.endings]
        encoded = self.tokenizer(
            pairs, truncation=True, max_length=self.max_length, padding=True, return_tensors="pt"
        )
        return {
            "inputs": {name: values.unflatten(0, (len(rows), -1)) for name, values in encoded.items()},
            "labels": torch.tensor([row.label for row in rows]),
        }
