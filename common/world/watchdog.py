"""Ends a job in which no rank gets on any more, and names the rank that holds it up."""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple, TypeVar

from common.world.base import World

T = TypeVar("T")

_TOPIC = "pulse"
_MOST_NAMED = 8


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
        self._idle, self._stopped = 0.0, threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._watch, self._post)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(5)

    def _post(self) -> None:
        for tick in count():
            if self._stopped.wait(self._interval):
                return
            if world := self.world:
                with suppress(Exception):  # A rank that can't post looks silent, which is what it is.
                    note = _Note(tick, self._idle, world.pulse.meetings, socket.gethostname())
                    world.post(_TOPIC, json.dumps(note))

    def _watch(self) -> None:
        waited = 0.0
        while not self.world and not self._stopped.wait(self._interval):
            waited += self._interval
            # Ranks start minutes apart where imports come from a busy file system.
            if waited > max(self._seconds, 300):
                self._on_hang(f"not all ranks joined in {waited:.0f} s. Can every node reach the master?")
        beats, allowed = -1, self._seconds
        while self.world and not self._stopped.wait(self._interval):
            pulse = self.world.pulse
            if pulse.beats != beats or not pulse.watchers:
                beats, self._idle, allowed = pulse.beats, 0.0, self._seconds
                continue
            self._idle += self._interval
            if self._idle >= allowed:
                verdict = self._judge(self.world)
                if verdict and pulse.beats == beats and not self._stopped.is_set():
                    self._on_hang(
                        f"nothing has moved for {self._seconds:g} s: {verdict}."
                        " If that is only slow, raise --hang-timeout."
                    )
                allowed = self._idle + self._seconds / 2

    def _judge(self, world: World) -> str | None:
        """Who holds the job up, or None while some rank still works."""
        if world.size == 1:
            return "rank 0 is stuck"
        before = self._read(world)
        self._stopped.wait(3 * self._interval)
        after = self._read(world)
        if before is None or after is None:
            return "the ranks' notes, which node 0 keeps, can't be read"
        alive = {rank: note for rank, note in enumerate(after) if note and note != before[rank]}
        if silent := [rank for rank in range(world.size) if rank not in alive and rank != world.rank]:
            return f"no answer comes from {_named(silent, after)}"
        if any(note.idle < self._seconds for note in alive.values()):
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
