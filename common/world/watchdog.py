"""Ends a job in which no rank makes progress, and names the rank that holds it up."""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple, TypeVar

from .base import World

T = TypeVar("T")

_TOPIC = "pulse"
_MOST_NAMED = 8
_NOTES_TO_MISS = 3


class _Note(NamedTuple):
    tick: int
    idle: float
    meetings: int
    host: str


class Watchdog:
    """Watches from a thread, first the wait for all ranks to join, and then the `world`.

    It counts its own ticks instead of reading a clock, so a job that was suspended has not hung.
    """

    def __init__(self, seconds: float, on_hang: Callable[[str], object]) -> None:
        self.world: World | None = None
        self._seconds, self._on_hang, self._interval = seconds, on_hang, min(10, seconds / 8)
        self._beats, self._idle, self._stopped = -1, 0.0, threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._watch, self._post)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(5)

    def _post(self) -> None:
        # The first note goes out at once, since it tells the others this rank's host.
        while not (world := self.world):
            if self._stopped.wait(0.05):
                return
        for tick in count():
            with suppress(Exception):  # A rank that can't post looks silent, which is what it is.
                note = _Note(tick, self._idle, world.pulse.meetings, socket.gethostname())
                world.post(_TOPIC, json.dumps(note))
            if self._stopped.wait(self._interval):
                return

    def _watch(self) -> None:
        waited = 0.0
        while not self.world and not self._stopped.wait(self._interval):
            waited += self._interval
            # Ranks start minutes apart where imports come from a busy file system.
            if waited > max(self._seconds, 300):
                self._on_hang(f"not all ranks joined in {waited:.0f} s. Can every node reach the master?")
        while self.world and self._tick(self.world):
            # A death is not worth the whole timeout, but NCCL, unlike Gloo, does not report one.
            overdue = self._idle >= self._seconds
            if self._idle >= _NOTES_TO_MISS * self._interval and (
                verdict := self._judge(self.world, overdue)
            ):
                hint = "If that is only slow, raise --hang-timeout."
                self._on_hang(f"nothing has moved for {self._idle:.0f} s: {verdict}. {hint}")

    def _tick(self, world: World) -> bool:
        """False once the watchdog is stopped."""
        if self._stopped.wait(self._interval):
            return False
        moved = world.pulse.beats != self._beats or not world.pulse.watchers
        self._beats, self._idle = world.pulse.beats, 0.0 if moved else self._idle + self._interval
        return True

    def _judge(self, world: World, overdue: bool) -> str | None:
        """Who holds the job up, or None while that may yet pass."""
        if world.size == 1:
            return "rank 0 is stuck" if overdue else None
        before, silence = self._read(world), 0.0
        while silence < (_NOTES_TO_MISS * self._interval if overdue else max(120, self._seconds / 15)):
            if not self._tick(world) or not self._idle or (not overdue and self._idle >= self._seconds):
                return None
            silence += self._interval
        after = self._read(world)
        if before is None or after is None:
            return None if before or after else "node 0, which keeps the ranks' notes, does not answer"
        alive = {rank: note for rank, note in enumerate(after) if note and note != before[rank]}
        if silent := [rank for rank in range(world.size) if rank not in alive and rank != world.rank]:
            return f"no answer comes from {_named(silent, after)}"
        if not overdue or any(note.idle < self._seconds for note in alive.values()):
            return None
        fewest = min((note.meetings for note in alive.values()), default=0)
        behind = [rank for rank, note in alive.items() if note.meetings == fewest]
        if len(behind) == len(alive):
            return "all ranks stand at the same point, so the network or the data may be stuck"
        return f"the others wait for {_named(behind, after)}"

    def _read(self, world: World) -> list[_Note | None] | None:
        texts = within(max(5, self._interval), lambda: world.posts(_TOPIC, range(world.size)))
        return [_Note(*json.loads(text)) if text else None for text in texts] if texts else None


def _named(ranks: list[int], notes: list[_Note | None]) -> str:
    names = [f"rank {rank}" + (f" on {note.host}" if (note := notes[rank]) else "") for rank in ranks]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def within(seconds: float, work: Callable[[], T]) -> T | None:
    """The result, or None if the work fails or is still stuck after so long."""
    results: list[T] = []

    def attempt() -> None:
        with suppress(Exception):
            results.append(work())

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None
