"""`--fork`: a new run that goes on from a checkpoint of another, its parent."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.core import checkpoints
from common.data import Plan
from common.runtime.atomic import new_folder
from common.runtime.errors import InputError
from common.runtime.logs import working
from common.runtime.runs import FORK_RECORD, RUN_RECORD, read_record, recorded_fork, write_record
from common.settings import Settings
from common.settings.kinds import step_range
from common.training import exports
from common.training.fine_tuning import require_trained
from common.training.origins import kept_by, matched, read_names
from common.training.planning import EXCLUDED_ROWS, ROWS_RECORD, Progress
from common.training.step import Stepper
from common.training.task import Task, Validation
from common.training.tracking import JOURNAL_FILES
from common.training.updates import snapshot_steps

log = logging.getLogger(__name__)


def fork(folder: Path, parent: Path, stepper: Stepper, plan: Plan, task: Task) -> Progress:
    """Starts the run in `folder`, which has no checkpoint of its own. Every rank calls this."""
    settings, world, validation = stepper.settings, stepper.world, task.validation
    step = world.on_main(lambda: _chosen_step(folder, parent, settings))
    progress = load_parent(folder, parent, step, stepper, plan, task)
    progress.validation_is_due &= validation is not None
    start = {name: getattr(progress, name) for name in ("step", "epoch", "steps_in_epoch")}
    world.on_main(lambda: write_record(folder / FORK_RECORD, {"parent": str(parent.absolute()), **start}))
    best = world.on_main(lambda: _inherit_best(folder, parent, validation, progress.step))
    if best is None or best != progress.best_score:
        progress.best_score, progress.validations_since_best = best, 0
    if progress.validations_since_best >= (settings.patience or math.inf):
        progress.validations_since_best = 0  # Whoever forks a run that has given up wants it to go on.
    log.info("forking %s after step %d", parent, progress.step)
    return progress


def _chosen_step(folder: Path, parent: Path, settings: Settings) -> int:
    """Of the checkpoint to go on from, where 0 is the parent's start."""
    saved = checkpoints.saved_steps(parent / "checkpoints")
    usable = saved if recorded_fork(parent) else [0, *saved]
    if settings.fork_step is not None:
        if settings.fork_step not in usable:
            raise InputError(f"--fork-step: {parent} can be forked after the steps {usable} only")
        return settings.fork_step
    earlier = recorded_fork(folder)
    if earlier and Path(earlier["parent"]).resolve() == parent.resolve() and earlier["step"] in usable:
        return int(earlier["step"])  # The fork was killed, and the parent may have gone on since.
    inherited = read_record(parent / RUN_RECORD)["settings"].get("skip_steps", [])
    if skipped := [step_range(text).start for text in settings.skip_steps if text not in inherited]:
        if not (before := [step for step in usable if step < min(skipped)]):
            raise InputError(
                f"--skip-steps: {parent} has no checkpoint before step {min(skipped)}."
                f" Fork {recorded_fork(parent)['parent']}, from which it came."
            )
        return before[-1]
    if not saved:
        raise InputError(f"--fork: {parent} has no checkpoint. --fork-step 0 goes from its start.")
    return saved[-1]


def load_parent(folder: Path, parent: Path, step: int, stepper: Stepper, plan: Plan, task: Task) -> Progress:
    """Takes the parent's state after `step`, for the run in `folder`. It writes nothing."""
    settings, world = stepper.settings, stepper.world
    if step == 0:
        return Progress().with_length(settings, plan)
    record, same_data = world.on_main(lambda: (read_record(parent / RUN_RECORD), _same_data(folder, parent)))
    state = checkpoints.newest(parent / "checkpoints", world, step)
    if state is None:
        raise InputError(f"{parent} no longer has its checkpoint of step {step}")
    _match_weights(state, parent, same_data, stepper, task)

    theirs = Progress(**state["progress"])
    if theirs.steps_in_epoch and not (same_data and state["plan"] == plan.identity):
        log.info("the data or the steps' size changed, so the fork begins a new epoch")
        theirs.epoch, theirs.steps_in_epoch = theirs.epoch + 1, 0
    progress = theirs.with_length(settings, plan)
    if progress.total <= progress.step:
        raise InputError(
            f"--fork: {parent} goes on from step {progress.step}, with {progress.epoch} epochs behind it, so"
            " nothing is left to train. Raise --epochs or --max-steps, which count from its start."
        )
    progress.best_score, progress.validations_since_best = theirs.best_score, theirs.validations_since_best
    progress.validation_is_due = theirs.validation_is_due and same_data

    state["bad_steps"] = []
    stored = state.get("extras", {})
    if fresh := [name for name in task.state if name not in stored]:
        log.info("%s has no %s, so that starts afresh", parent, " and no ".join(fresh))
    if not _average_goes_on(record["settings"], theirs, settings, progress.total):
        state["average"] = None
    if _is_another_optimizer(record["settings"], state, stepper):
        log.info("the optimizer is another kind, or has other groups, so it starts afresh")
        state |= {"optimizer": {}, "optimizer_groups": [], "optimizer_layout": None}
    stepper.load_state_dict(state, may_lack=fresh)
    return progress


def _same_data(folder: Path, parent: Path) -> bool:
    if not (folder / RUN_RECORD).exists():  # A loop of one's own may keep no record.
        return True
    runs = folder, parent
    ours, theirs = (read_record(run / RUN_RECORD)["inputs"] | {EXCLUDED_ROWS: None} for run in runs)
    if ours != theirs or not all((run / ROWS_RECORD).exists() for run in runs):
        return bool(ours == theirs)
    ours, theirs = (read_record(run / ROWS_RECORD) for run in runs)
    return all(ours[name] == theirs[name] for name in ("rows", "sample") if ours[name] and theirs[name])


def _match_weights(
    state: dict[str, Any], parent: Path, same_data: bool, stepper: Stepper, task: Task
) -> None:
    """Changes the parent's `state` into one for the fork's classes, tokens or speakers."""

    def known_names() -> Mapping[str, Sequence[str]]:
        kept = kept_by(parent)
        known = read_names(kept, task.named_rows) if kept else {}
        is_unrecorded = task.named_rows.keys() - known.keys() or (task.save_preprocessing and not kept)
        if is_unrecorded and not same_data:
            raise InputError(
                f"--fork: {parent} has not recorded its vocabulary or classes, so its weights can't be"
                " matched with other data. Resume it for a step, which records them, and fork it then."
            )
        return known

    if dropped := state["model"].keys() - stepper.model.state_dict().keys():
        raise InputError(f"--fork: the model lacks {parent}'s {min(dropped)}. Try --init-from.")
    known = stepper.world.on_main(known_names)
    try:
        theirs, frozen = stepper.base.filled_in(stepper.model, state), state.pop("frozen", {})
    except InputError as misfit:
        raise InputError(f"--fork: {misfit}") from None
    # The rows that LoRA has left out come from the given weights, which the recipe has matched already.
    rows = {
        kind: replace(named, tensors=[name for name in named.tensors if name not in frozen])
        for kind, named in task.named_rows.items()
    }
    try:
        state["model"], new = matched(stepper.model, theirs, parent, rows, known)
    except InputError as misfit:
        raise InputError(f"--fork: {misfit}. Try --init-from.") from None
    require_trained(stepper.model, new)
    if moved := {name for name, weight in theirs.items() if state["model"][name] is not weight}:
        # The moments and the average are of the rows as they were.
        layout = state.get("optimizer_layout") or {"parameters": []}
        staying = {str(place) for place, name in enumerate(layout["parameters"]) if name not in moved}
        state["optimizer"] = {place: each for place, each in state["optimizer"].items() if place in staying}
        state["average"] = None


def _average_goes_on(theirs: Mapping[str, Any], at: Progress, settings: Settings, total: int) -> bool:
    """An exponential one always does. A mean does if its snapshots so far are those that the fork wants."""
    taken = snapshot_steps(at.total, theirs.get("average_last"), theirs.get("average_every", 1))
    wanted = snapshot_steps(total, settings.average_last, settings.average_every)
    taken_so_far, wanted_so_far = ({step for step in steps if step <= at.step} for steps in (taken, wanted))
    return bool(settings.ema or (taken_so_far and taken_so_far == wanted_so_far))


def _is_another_optimizer(theirs: Mapping[str, Any], state: Mapping[str, Any], stepper: Stepper) -> bool:
    settings, tuning = stepper.settings, stepper.settings.fine_tuning()
    if (layout := state.get("optimizer_layout")) and layout["kind"] != type(stepper.optimizer).__name__:
        return True
    # Older checkpoints know a parameter's moments only by its place, which these settings change.
    is_regrouped = theirs["decay_norms"] != settings.decay_norms or any(
        [tuning.freeze, tuning.layer_decay, tuning.head_lr is not None]
    )
    return theirs["optimizer"] != settings.optimizer or (is_regrouped and not state.get("optimizer_layout"))


def _inherit_best(folder: Path, parent: Path, validation: Validation | None, up_to: int) -> float | None:
    """Copies the parent's best/, unless it is of other data or a later step, and returns its merit."""
    # What a killed try has left is from steps that are about to be taken again.
    shutil.rmtree(folder / "best", ignore_errors=True)
    best = exports.best_so_far(parent)
    if not (best and validation and validation.metric in best):
        return None
    if best["step"] > up_to or not _same_data(folder, parent):
        return None
    with new_folder(folder / "best") as partial:
        _copy_files(parent / "best", partial, link=False)
    return exports.merit(best, validation)


def keep_parent(parent: Path, step: int, copy: Path) -> None:
    """Copies what a fork starts from, since a parent that goes on removes its old checkpoints.

    `copy` becomes a run folder that can be forked after `step`, with the same result as `parent` now.
    """
    folders = {parent / "checkpoints" / f"step-{step:08d}", parent / "best", kept_by(parent)}
    try:
        with working(f"keeping the checkpoint of {parent}"), new_folder(copy) as partial:
            # A run appends to its logs, so links to those would not stay as they are.
            for name in (RUN_RECORD, FORK_RECORD, ROWS_RECORD, "config.toml", *JOURNAL_FILES):
                if (parent / name).exists():
                    shutil.copyfile(parent / name, partial / name)
            for folder in filter(None, folders):
                _copy_files(folder, partial / folder.relative_to(parent), link=True)
    except OSError as error:
        shutil.rmtree(copy, ignore_errors=True)  # That of an earlier try may be of another step.
        log.warning("this fork can be repeated only while %s keeps step %d: %s", parent, step, error)


def _copy_files(source: Path, target: Path, link: bool) -> None:
    """Unlike `copytree`, it leaves out the modes, since a parent may be read-only."""
    for file in filter(Path.is_file, source.rglob("*")):
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if link:
            with suppress(OSError):
                copy.hardlink_to(file)
        if not copy.exists():
            shutil.copyfile(file, copy)
