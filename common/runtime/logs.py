"""What a command shows: rank 0's messages, on the console and in the run's log, and long work's progress.

tqdm is imported where it is used, because the core imports this package and installs without it.
"""

import io
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUIET_SECONDS, _SECONDS_A_LINE, _SECONDS_A_LOOK = 5.0, 30.0, 0.25
SHOWN_BY_BAR = {"shown_by_bar": True}
"""As a record's `extra`: on a terminal, the progress bar says this already."""


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.file: Path | None = None
        self.to_stderr = self.is_main = False
        # Messages about the data come before there is a run folder to file them in.
        self._unfiled: deque[str] = deque(maxlen=1000)

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        line = ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        self._unfiled.append(f"{logging.Formatter().formatTime(record)[:19]}  {line}\n")
        # A closed pipe or a full disk is no reason to lose the step in hand.
        with suppress(OSError):
            if not (getattr(record, "shown_by_bar", False) and sys.stdout.isatty()):
                tqdm.write(line, file=sys.stderr if self.to_stderr else sys.stdout)
                sys.stdout.flush()
        with suppress(OSError):
            if self.file:
                with self.file.open("a", encoding="utf-8") as file:
                    file.writelines(self._unfiled)
                self._unfiled.clear()


_handler = _Handler()


def start(package: str, is_main: bool) -> None:
    """Shows what `common` and the recipe's package log."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A job's locale may know only ASCII.
    _handler.is_main = is_main
    _handler.setLevel(logging.INFO if is_main else logging.ERROR)
    for name in {"common", package.partition(".")[0]}:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.addHandler(_handler)


def new_bar(is_main: bool | None = None, **options: Any) -> Any:
    """A tqdm bar, which is drawn only by rank 0, and only on a terminal."""
    from tqdm import tqdm

    stream = sys.stderr if _handler.to_stderr else sys.stdout
    hidden = not ((_handler.is_main if is_main is None else is_main) and stream.isatty())
    # A container's terminal may report a size of 0, at which tqdm would draw nothing.
    sized = not hidden and min(os.get_terminal_size(stream.fileno())) > 0
    size: dict[str, Any] = {"dynamic_ncols": True} if sized else {"ncols": 100, "nrows": 24}
    return tqdm(disable=hidden, file=stream, **size, **options)


def use_stderr() -> None:
    _handler.to_stderr = True


@contextmanager
def quietly() -> Iterator[None]:
    """Shows only warnings, and the progress of long work."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or hasattr(record, "shown_by_bar")

    _handler.addFilter(is_shown)
    try:
        yield
    finally:
        _handler.removeFilter(is_shown)


@contextmanager
def also_to(path: Path) -> Iterator[None]:
    _handler.file = path
    try:
        yield
    finally:
        _handler.file = None


@dataclass(eq=False)
class Work:
    """One piece of work in hand. Whoever does it adds to `done`."""

    title: str
    total: int | None
    unit: str
    done: int = 0
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        from tqdm import tqdm

        elapsed = tqdm.format_interval(time.monotonic() - self.began)
        count = f"{self.done:,} of {self.total:,}" if self.total else f"{self.done:,}"
        return f"{self.title}: " + (f"{count} {self.unit} after {elapsed}" if self.unit else elapsed)


@contextmanager
def working(title: str, total: int | None = None, unit: str = "") -> Iterator[Work]:
    """Shows the work inside it, if that takes more than 5 seconds. Without a `unit`, only the time shows."""
    _display.add(work := Work(title, total, unit))
    try:
        yield work
    finally:
        _display.remove(work)


def counted(items: Iterable[T], title: str, total: int | None = None, unit: str = "rows") -> Iterator[T]:
    """The same items, counted as in `working`."""
    with working(title, total, unit) as work:
        for item in items:
            yield item
            work.done += 1


class _Display:
    """Shows work as a bar on a terminal, and as a line now and then in a log.

    A thread does this, so that a wait for a lock, or one long call into a library, is not silent either.
    """

    def __init__(self) -> None:
        # The garbage collector may end a `counted` while this very thread holds the lock.
        self._lock = threading.RLock()
        self._works: list[Work] = []
        self._watcher: threading.Thread | None = None
        self._shown: Work | None = None
        self._bar: Any = None
        self._next_line = 0.0

    def add(self, work: Work) -> None:
        with self._lock:
            if not self._works:
                self._next_line = work.began + _QUIET_SECONDS
            self._works.append(work)
            if not (self._watcher and self._watcher.is_alive()):
                self._watcher = threading.Thread(target=self._watch, daemon=True)
                self._watcher.start()

    def remove(self, work: Work) -> None:
        with self._lock:
            self._works.remove(work)
            if work is self._shown:
                self._close_bar()

    def _watch(self) -> None:
        while True:
            time.sleep(_SECONDS_A_LOOK)
            with self._lock, suppress(OSError):
                if not (works := self._works.copy()):
                    self._watcher = None
                    return
                if time.monotonic() >= works[0].began + _QUIET_SECONDS:
                    # The outermost work that knows its size tells best how long the wait will be.
                    self._show(next((work for work in works if work.total), works[-1]))

    def _show(self, work: Work) -> None:
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_A_LINE
            log.info("%s", str(work), extra=SHOWN_BY_BAR)
        if work is not self._shown:
            self._close_bar()
            layout = "{desc}|{bar}|" if work.total else "{desc}"
            self._shown, self._bar = work, new_bar(total=work.total, bar_format=layout, leave=False)
        self._bar.n = work.done
        self._bar.set_description_str(f"{work} ")

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._shown = self._bar = None


_display = _Display()
