"""What a trial of `samestep verify` has seen, and where two trials first part. It imports no torch."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal[
    "start", "count", "prediction", "metric",
    "plan", "row", "batch",
    "input", "output", "term", "gradient", "loss", "buffer", "weight", "state",
]  # fmt: skip


class Place(NamedTuple):
    kind: Kind
    step: int
    """From 1. What comes before the first step has 0."""
    name: str
    """Of the row, module, term, tensor or metric."""
    micro_batch: int | None = None
    repeat: int = 0
    """Counts the calls of one module in a pass, or the draws of one row."""


@dataclass
class Record:
    """For each place, in the order in which they were met, the value that each rank there has seen."""

    seen: dict[Place, list[str]] = field(default_factory=dict)
    cut_fault: str | None = None

    def note(self, place: Place, value: str) -> None:
        """A pass that is computed again replaces what it gave before."""
        self.seen[place] = [value]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps([list(self.seen.items()), self.cut_fault]))

    @classmethod
    def of_all_ranks(cls, files: list[Path]) -> "Record":
        record = cls()
        for file in files:
            seen, record.cut_fault = json.loads(file.read_text())
            for place, values in seen:
                record.seen.setdefault(Place(*place), []).extend(values)
        return record


def first_difference(first: Record, other: Record, kinds: Collection[Kind], after: int = -1) -> Place | None:
    """The earliest place, of these kinds and `after` that step, where any rank has seen something else."""
    for place, values in first.seen.items():
        if place.kind in kinds and place.step > after and set(other.seen.get(place, [])) != set(values):
            return place
    return None
