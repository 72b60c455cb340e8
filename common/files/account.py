"""The account of the data: which files and columns were taken as what, and all that was left out.

Readers add to it as they go. Each note is printed at once, kept with any cache that is being built, and
stored with the run. Notes name a file without its folder, since a cache outlives the move of its data.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from common.runtime.errors import InputError

log = logging.getLogger(__name__)

Notes = dict[str, bool]
"""Each note's text, and whether it is a warning."""

_notes: Notes = {}
_recordings: list[Notes] = []


def note(text: str, is_warning: bool = False) -> None:
    """Adds a line to the account. A file that is read twice is noted once."""
    if text not in _notes:
        log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
    for notes in (_notes, *_recordings):
        notes[text] = is_warning


def take() -> list[str]:
    """The notes so far. The account then starts anew, for the process's next run."""
    lines = list(_notes)
    _notes.clear()
    return lines


@contextmanager
def apart() -> Iterator[None]:
    """The notes that are made inside are of another run's data, and so are not kept."""
    own = dict(_notes)
    try:
        yield
    finally:
        _notes.clear()
        _notes.update(own)


@contextmanager
def recorded() -> Iterator[Notes]:
    """Collects the notes that are made inside, for a cache to repeat."""
    notes: Notes = {}
    _recordings.append(notes)
    try:
        yield notes
    finally:
        _recordings.pop()


def amount(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"


class LeftOut:
    """Counts by reason what is left out of one file or set, and notes that at the end of a `with` block."""

    def __init__(self, source: str, skip_bad_rows: bool = False) -> None:
        self._source, self._skips = source, skip_bad_rows
        self._counts: Counter[tuple[str, str, bool]] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, reason: str, example: str, count: int = 1, unit: str = "row", warn: bool = False) -> None:
        """`example` is a line, a name or a character, of which the first for each reason is shown."""
        self._counts[reason, unit, warn] += count
        self._firsts.setdefault(reason, example)

    def bad_row(self, where: str, reason: str, detail: str = "") -> None:
        """Refuses a row, or counts it with --skip-bad-rows. What differs from row to row goes in `detail`."""
        if not self._skips:
            raise InputError(
                f"{where}: {reason}{detail and f' ({detail})'}. --skip-bad-rows leaves out such rows."
            )
        self.add(reason, where.rpartition("/")[2], warn=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for (reason, unit, warn), count in self._counts.items() if error is None else ():
            note(
                f"{self._source}: left out {amount(count, unit)}: {reason} (first: {self._firsts[reason]})",
                warn,
            )
