"""Runs a job in one process, and turns the way that it ends into one message and an exit status."""

import importlib
import logging
import re
import shlex
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from common.cli.options import refusal_on_cpu, training_settings
from common.cli.supervisor import link
from common.files import revisions
from common.runtime import errors, launched, logs, process, stopping
from common.runtime.errors import Ending, Planned, RunFailed, Stopped
from common.settings import EvalSettings, Machine, PredictSettings, Pretrained, Settings
from common.settings.kinds import flag, seconds
from common.settings.machine import fitted

if TYPE_CHECKING:
    from common.world import World

log = logging.getLogger(__name__)

_QUIET_SECONDS = 5
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Horovod has been shut down|remote process exited")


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
    training_flags: list[str] | None = None
    """The flags of a training command, which are read again on top of a stored run's defaults."""
    saves_on_stop: bool = True
    """False for a job that has training's settings but keeps no run, so that a signal just ends it."""


def run_rank(job: Job) -> int:
    training = job.settings if isinstance(job.settings, Settings) else None
    if training and job.saves_on_stop and not training.plan_only:
        stopping.listen()
        if training.time_limit:
            stopping.request(after=seconds(training.time_limit))
    try:
        link().follow(on_loss=lambda: process.exit_at_once(0))
    except OSError as error:
        raise RunFailed(f"rank {launched.rank()} can't reach the command that started it: {error}") from None

    def fail(ending: Ending) -> NoReturn:
        # The other ranks may be inside a collective, on which an orderly exit would wait.
        process.exit_at_once(report(ending, watchdog.world, job.settings.restarts > 0))

    if training:
        process.ask_for_huge_pages()
    with process.fast_imports():
        process.load_torch()
        from common.training.hardware import configure
        from common.world import join
        from common.world.watchdog import Watchdog

    watchdog = Watchdog(seconds(job.settings.hang_timeout), lambda message: fail(RunFailed(message)))
    ending: Ending | None = None
    try:
        with process.fast_imports():
            configure(job.settings.threads, bool(training and training.exact), job.settings.tf32)
            world = watchdog.world = join(job.settings.device)
            if training and world.device.type == "cpu" and not training.sharding().shard:
                process.keep_freed_memory()
            logs.start(job.package, world.is_main)
            function = _function_of(job)
            if training:
                importlib.import_module("torch._dynamo")  # The optimizer would, later.
        try:
            call(function, job, world)
        except (Stopped, Planned) as orderly:
            ending = orderly
        watchdog.stop()
        # Report first, so that the supervisor can end a rank that hangs on its way out.
        status = report(ending) if ending else 0
        link().tell(0, "")
        world.close()
    except (Exception, KeyboardInterrupt) as error:
        fail(_as_ending(error, job))
    return status


def _function_of(job: Job) -> Callable[..., object]:
    """Imports the recipe. For `prepare` and `rows`, its task is only built and looked at."""
    module = importlib.import_module(f"{job.package}.{job.module}")

    def look_at_task(settings: Settings, world: "World") -> None:
        from common.training.starting import preview

        _, task = module.build_task(settings, world)
        if last_words := preview(task, settings):
            print(last_words, file=sys.stderr)

    previews = getattr(job.settings, "plan_only", False) and hasattr(module, "build_task")
    return look_at_task if previews else getattr(module, job.function)


def call(function: Callable[..., object], job: Job, world: "World") -> None:
    """Calls the job's function with the settings for this hardware and stored run. Call on all ranks."""
    from common.training import hardware

    found = hardware.describe(world)
    settings = fitted(job.settings, found)
    if isinstance(settings, EvalSettings | PredictSettings) and found.gpus:
        log.info("%s in %s", world.device.type, settings.precision)
        hardware.announce(settings, found)
    if isinstance(settings, Settings) and job.training_flags is not None:
        meant = training_settings(job.package, job.training_flags, found, world.on_main)
        today, kept = settings.lasting(), meant.lasting()
        if others := [f"{flag(n)} {v}" for n, v in kept.items() if v != today[n] and n != "revisions"]:
            log.info("this command began a run under other defaults, and keeps them: %s", ", ".join(others))
        check = partial(refusal_on_cpu, job.package, job.training_flags, meant)
        refusal = None if found.gpus else world.on_main(check)
        settings = replace(meant, device=settings.device, nproc=settings.nproc, refusal_if_new=refusal)
    with ExitStack() as stack:
        arguments = job.arguments
        if isinstance(settings, EvalSettings | PredictSettings) and arguments and arguments[0]:
            from common.serving.unfinished import as_saved_model

            arguments = (stack.enter_context(as_saved_model(arguments[0], job.package, world, settings)),)
        revisions.pin(settings.revisions if isinstance(settings, Settings | Pretrained) else ())
        function(*arguments, settings, world)


def report(ending: Ending, world: "World | None" = None, restarts: bool = False) -> int:
    """Says why the job ended, once for all ranks. Returns this process's exit status."""
    orderly = isinstance(ending, Stopped | Planned)
    message = str(ending) if orderly else f"error: {ending}"
    # A supervisor picks one message for its node, but Slurm puts all nodes' into one file.
    one_log = not link().is_supervised or (launched.in_slurm_step() and ending.status != RunFailed.status)
    may_be_shared = not isinstance(ending, errors.RankCannotStart | errors.BrokenGpu)
    if launched.rank() != 0 and one_log and may_be_shared and (orderly or _rank_0_has_spoken(world)):
        message = ""
    told = link().tell(ending.status, message)
    if message and not told:
        print(message, file=sys.stderr, flush=True)
    if world and launched.rank() == 0:
        from common.world.watchdog import within

        within(1, lambda: world.post("ending", "said"))
    # On any status but 0, the launcher buries the supervisor's message under its own, or restarts the ranks.
    return int(restarts and isinstance(ending, RunFailed)) if told else ending.status


def _rank_0_has_spoken(world: "World | None") -> bool:
    """Waits a moment for rank 0 to report, since most faults strike all ranks."""
    if world is None:
        # The settings are at fault, which all ranks share. Leaving now would get rank 0 killed unheard.
        time.sleep(_QUIET_SECONDS)
        return launched.starter() == "srun" or stopping.requested()
    from common.world.watchdog import within

    for _ in range(_QUIET_SECONDS * 5):
        # If the store is gone too, rank 0 has exited already.
        if within(1, lambda: world.posts("ending", range(1))) != [None]:
            return True
        time.sleep(0.2)
    return False


def _as_ending(error: BaseException, job: Job) -> Ending:
    if isinstance(error, errors.OutOfMemory):
        command = shlex.join([sys.executable, "-m", *job.module_and_flags, *error.flags])
        return RunFailed(f"{error}\n  {command}")
    if isinstance(error, Ending):
        return error
    if isinstance(error, KeyboardInterrupt):
        return RunFailed("interrupted")
    if isinstance(error, OSError) and error.strerror and error.filename:
        rows = [note for note in getattr(error, "__notes__", ()) if note.startswith("While loading")]
        kind = errors.Unavailable if isinstance(error, ConnectionError) else RunFailed
        return kind("\n".join([f"{error.filename}: {error.strerror}", *rows]))
    if _LOST_PEER.search(str(error)):
        return RunFailed(f"rank {launched.rank()} lost another rank, whose node has the cause: {error}")
    return RunFailed(f"rank {launched.rank()} failed\n" + "".join(traceback.format_exception(error)).rstrip())
