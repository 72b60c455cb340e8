"""Runs a job in one process, and turns the way that it ends into one message and an exit status."""

import importlib
import os
import shlex
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from typing import Any

from common import logs, stopping
from common.cli.supervisor import end_workers, follow_supervisor, tell_supervisor
from common.errors import Ending, OutOfMemory, RunFailed, Stopped
from common.settings import Machine, Settings, seconds

_QUIET_SECONDS = 10


@dataclass(frozen=True)
class Job:
    """A call of `package.module.function(*arguments, settings, world)` on every rank."""

    package: str
    module: str
    function: str
    arguments: tuple[Any, ...]
    settings: Machine
    module_and_flags: list[str]
    """What follows `python -m` to start this job again."""


def run_rank(job: Job) -> int:
    training = job.settings if isinstance(job.settings, Settings) else None
    if training:
        stopping.listen()
        if training.time_limit:
            stopping.request(after=seconds(training.time_limit))
    follow_supervisor()

    from common.training.hardware import configure
    from common.world import join

    world = None
    try:
        configure(job.settings.threads, exact=bool(training and training.exact))
        world = join(job.settings.device)
        logs.start(job.package, world.is_main)
        function = getattr(importlib.import_module(f"{job.package}.{job.module}"), job.function)
        function(*job.arguments, job.settings, world)
        world.close()
    except Stopped as stopped:
        assert world
        world.close()
        return report(stopped)
    except (Exception, KeyboardInterrupt) as error:
        status = report(_as_ending(error, job))
        # The other ranks may be inside a collective, on which an orderly exit would wait.
        sys.stdout.flush()
        end_workers()
        os._exit(status)
    tell_supervisor(0, "")
    return 0


def report(ending: Ending) -> int:
    """Says once, and not once a rank, why the job ended. Returns this process's exit status."""
    message = str(ending) if isinstance(ending, Stopped) else f"error: {ending}"
    if tell_supervisor(ending.status, message):
        return 0  # The launcher would bury the message under a report of its own.
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["LOCAL_RANK"] != "0":
        # If rank 0 has the same to say, torchrun ends this process while it waits.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_QUIET_SECONDS)
    print(message, file=sys.stderr, flush=True)
    return ending.status


def _as_ending(error: BaseException, job: Job) -> Ending:
    if isinstance(error, OutOfMemory):
        return RunFailed(
            f"{error}\n  {shlex.join([sys.executable, '-m', *job.module_and_flags, *error.flags])}"
        )
    if isinstance(error, Ending):
        return error
    if isinstance(error, KeyboardInterrupt):
        return RunFailed("interrupted")
    if isinstance(error, OSError) and error.strerror and error.filename:
        return RunFailed(f"{error.filename}: {error.strerror}")
    return RunFailed(
        f"rank {os.environ.get('RANK', 0)} failed\n" + "".join(traceback.format_exception(error)).rstrip()
    )
