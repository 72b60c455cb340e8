"""`samestep replay`: goes back to a step of a run, and takes it again. It writes nothing into the run."""

import logging
import math
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.checking.probes import breakdown, undone
from common.core import Step, checkpoints
from common.core.exact import platform
from common.runtime.errors import InputError
from common.runtime.runs import FINGERPRINTS, METRICS, last_state, logged_entries, recorded_fork
from common.settings import Settings, flag
from common.settings.config_file import as_config, may_be_a_path
from common.settings.stored import read_run
from common.training import starting
from common.training.forking import load_parent
from common.training.planning import Progress
from common.training.run_folder import RunFolder
from common.training.step import StepResult
from common.world import World

log = logging.getLogger(__name__)

_ROUNDING = 1e-3

_Entries = Mapping[int, Mapping[str, Any]]


def replay(module: str, step: int, top: int, settings: Settings, world: World) -> None:
    model, task = starting.task_of(module, settings, world)
    task = starting.with_all_inputs(task, settings, world)
    folder = RunFolder(task.recipe, settings, task.inputs)
    world.on_main(folder.check_unchanged)
    run = folder.path
    again = starting.TaskRun(model, task, settings, world)
    _go_back(run, step, again)
    stepper, progress = again.stepper, again.progress
    if step > progress.total:
        raise InputError(f"{run} has {progress.total} steps, so there is no step {step}")
    start = progress.step
    log.info("replaying %s from %s", run, f"its checkpoint of step {start}" if start else "its start")

    logged, layout = world.on_main(lambda: (logged_entries(run / METRICS), last_state(run).get("layout", {})))
    here = platform(world.device)
    if (there := layout.get("platform", here)) != here:
        log.warning("the run was on %s, and this is %s, so noise and bits may differ", there, here)
    # For log entries that lack the number of ranks. A checkpoint has it where it decides the cut.
    ranks = layout["cut"][0] if len(layout.get("cut", [])) > 1 else 1
    entries, results = list(logged.values()), dict[int, StepResult]()

    def ranks_at(number: int) -> int:
        """From the log entry that covers the step."""
        place = bisect_left(entries, number, key=lambda entry: entry["step"])
        return int(entries[place].get("ranks", ranks) if place < len(entries) else ranks)

    def steps() -> Iterator[Step]:
        # Each step is cut as the run cut it for its own ranks, so that it gets the same noise.
        for size, numbers in groupby(range(start + 1, step + 1), ranks_at):
            again.cutter = replace(again.cutter, world_size=size)
            yield from again.steps(max_steps=max(numbers))

    hidden = None if world.is_main else True
    for each in tqdm(steps(), total=step - start, unit="step", leave=False, disable=hidden):
        number, share, lr = each.number, each.share, again.learning_rate(each.number)
        if number < step:
            results[number] = again.take(each)
            continue
        with undone(stepper):
            result = results[number] = again.take(each)
        lines = [f"Step {step}: loss {result.loss:.6g}, gradient norm {result.grad_norm:.6g}, lr {lr:.3g}"]
        lines += [f"It is skipped: {result.skipped}."] if result.skipped else []
        lines += world.on_main(lambda: [_about_the_loss(results, logged), *_about_the_bits(results, run)])
        if share.count:
            lines += [*breakdown(stepper, task, share, top), ""]
            lines += world.on_main(lambda: _ways_on(task.recipe, settings, run, start, step))
    if world.is_main:
        print(*lines, sep="\n", flush=True)


def _go_back(run: Path, step: int, again: starting.TaskRun) -> None:
    """To the newest state before `step`."""
    world, plan = again.world, again.plan
    fork = world.on_main(lambda: recorded_fork(run))
    if fork and step <= fork["step"]:
        raise InputError(f"step {step} came before the fork, so replay {shlex.quote(fork['parent'])}")
    if state := checkpoints.newest(run / "checkpoints", world, step - 1):
        again.load_state_dict(state)
    elif fork:
        parent = again.settings.fork or Path(fork["parent"])
        again.progress = load_parent(run, parent, fork["step"], again.stepper, plan, again.task)
    else:
        again.progress = Progress().with_length(again.settings, plan)


def _about_the_loss(results: Mapping[int, StepResult], logged: _Entries) -> str:
    # A spike between two entries is in the later one, as the largest loss since the one before.
    known = {entry["loss_max_step"]: entry["loss_max"] for entry in logged.values() if "loss_max" in entry}
    known |= {number: entry["loss"] for number, entry in logged.items()}
    if not (number := max(known.keys() & results.keys(), default=None)):
        return "The log has no loss of the steps that were replayed, so there is none to compare with."
    ours, theirs = results[number].loss, known[number]
    which = "the logged loss" if number == max(results) else f"the nearest logged loss, of step {number},"
    # A loss that is not finite is logged as null.
    if ours == theirs or (theirs is None and not math.isfinite(ours)):
        return f"The replay meets {which} exactly."
    if theirs is not None and math.isclose(ours, theirs, rel_tol=_ROUNDING):
        return f"The replay meets {which} within {_ROUNDING:.1%}: {ours:.6g} for {theirs:.6g}."
    return (
        f"The replay does not meet {which} with {ours:.6g} for {theirs}. Rounding grows without --exact, and"
        " other hardware draws other noise. Otherwise the code has changed, or a device was faulty."
    )


def _about_the_bits(results: Mapping[int, StepResult], run: Path) -> list[str]:
    logged = logged_entries(run / FINGERPRINTS)
    compared = [number for number in results if number in logged]
    for number in compared:
        if results[number].fingerprint != logged[number]["gradient"]:
            return [f"The gradient's bits first differ from the run's at step {number}."]
    return [f"The gradient has the run's bits in steps {compared[0]} to {compared[-1]}."] if compared else []


def _ways_on(recipe: str, settings: Settings, run: Path, start: int, step: int) -> list[str]:
    fork, config = recorded_fork(run), run / "config.toml"
    words: list[object] = ["samestep", "train", recipe.removeprefix("recipes.")]
    if fork and fork["step"] == start:  # The checkpoint is the parent's, but the settings are the fork's.
        words += ["--config", config, "--fork", settings.fork or fork["parent"]]
    else:
        words += ["--fork", run]
    stored, now = read_run(run, type(settings)).config, as_config(settings)
    for name, value in now.items():
        has_moved = may_be_a_path(settings, name) and stored.get(name, value) != value
        if has_moved and name != "fork":
            words += [flag(name), value]
    command = shlex.join(map(str, [*words, "--fork-step", start]))
    excluded = f"  # With the lines of {settings.exclude_rows} too." if settings.exclude_rows else ""
    return [
        "To go on without this step, or without the rows whose numbers are the lines of a file:",
        f"  {command} --skip-steps {' '.join([*settings.skip_steps, str(step)])}",
        f"  {command} --exclude-rows FILE{excluded}",
    ]
