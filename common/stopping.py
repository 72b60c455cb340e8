"""Turns signals into a request that the loop reads between steps."""

import ctypes
import math
import os
import signal
import sys
import time
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

_PR_SET_PDEATHSIG = 1

_received: list[int] = []
_deadline = math.inf


def listen() -> None:
    """From now on a stop signal only asks. A second Ctrl-C ends the process without saving."""
    for number in STOP_SIGNALS:
        signal.signal(number, _note)


def _note(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT:
        if number in _received:
            raise KeyboardInterrupt
        if os.isatty(2):
            os.write(2, b"\nSaving after the next step. Press Ctrl-C again to quit without saving.\n")
    _received.append(number)


def request(after: float = 0) -> None:
    """Asks for a stop, now or after so many seconds."""
    global _deadline
    _deadline = min(_deadline, time.monotonic() + after)


def requested() -> bool:
    return bool(_received) or time.monotonic() >= _deadline


def ignore_in_worker(worker_id: int) -> None:
    """Schedulers signal every process of a job. A loader worker must live until its rank has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent()


def end_with_parent() -> None:
    """For a process that ignores stop signals, and so could be left behind by a parent that is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
