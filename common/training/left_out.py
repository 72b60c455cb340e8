"""`--skip-steps` and `--exclude-rows`. All other steps keep their numbers, rows and seeds."""

from pathlib import Path

import numpy as np

from common.data import Draws
from common.files.digest import digest_value
from common.files.text import read_text, split_lines
from common.runtime.errors import InputError
from common.settings import Settings
from common.settings.kinds import step_range

EXCLUDED_ROWS = "the list of --exclude-rows"
"""Its name among a run's inputs."""


class LeftOut:
    """Takes rows out of steps. A step that keeps fewer than `min_rows` is skipped."""

    def __init__(self, settings: Settings, rows: int, min_rows: int) -> None:
        self._steps, self._min_rows = list(map(step_range, settings.skip_steps)), min_rows
        self._rows = np.array(_listed_rows(settings.exclude_rows) if settings.exclude_rows else [], np.int64)
        if len(self._rows) and self._rows[-1] >= rows:
            raise InputError(
                f"{settings.exclude_rows} lists row {self._rows[-1]}, but there are {rows}, counted from 0"
            )

    def applied(self, number: int, step: Draws) -> Draws:
        """What is left of step `number`, which may be nothing."""
        if any(number in steps for steps in self._steps):
            return step[:0]
        if not len(self._rows):
            return step
        kept = step[np.flatnonzero(~np.isin(step.rows, self._rows))]
        return kept if len(kept) >= self._min_rows else step[:0]


def as_inputs(settings: Settings) -> dict[str, str]:
    """By the rows themselves, so that the file may move or be saved again."""
    return {EXCLUDED_ROWS: digest_value(_listed_rows(settings.exclude_rows))} if settings.exclude_rows else {}


def _listed_rows(path: Path) -> list[int]:
    """A row on each line. A tab may follow, and anything after it, as in what `samestep rows` prints."""
    rows = set()
    for number, line in enumerate(split_lines(read_text(path)), 1):
        if not (cell := line.strip().partition("\t")[0].partition("#")[0].strip()):
            continue
        if not (cell.isascii() and cell.isdecimal() and len(cell) < 19):
            raise InputError(f"{path}, line {number}: expected one row's number, from 0, not {cell[:40]!r}")
        rows.add(int(cell))
    if not rows:
        raise InputError(f"{path} lists no rows")
    return sorted(rows)
