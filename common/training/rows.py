"""`samestep rows`: the rows of one step, worked out from the plan without training."""

import os
import re
import sys

from common.data import Plan
from common.runtime.errors import InputError
from common.runtime.runs import FORK_RECORD, last_state, read_record
from common.settings import Settings
from common.training.progress import Progress, plan_changes
from common.training.run_folder import RunFolder
from common.training.task import Task


def print_rows(step: int, plan: Plan, task: Task, settings: Settings) -> None:
    run, start = RunFolder(task.recipe, settings, task.inputs), Progress()
    if changes := run.changes():
        raise InputError(f"these are not the data and settings of {run.path}:\n  " + "\n  ".join(changes))
    state = last_state(run.path)
    if plan_changes(state.get("plan", {}), plan):
        raise InputError(f"the recipe now plans other steps than {run.path} took. Has its code changed?")
    if (run.path / FORK_RECORD).exists():
        fork = read_record(run.path / FORK_RECORD)
        if step <= fork["step"]:
            raise InputError(f"step {step} came before the fork, so ask {fork['parent']}")
        start = Progress(step=fork["step"], epoch=fork["epoch"], steps_in_epoch=fork["steps_in_epoch"])
    # --patience may have ended the run early.
    is_finished = state and (run.path / "results.json").exists()
    if step > (
        total := state["progress"]["step"] if is_finished else start.with_length(settings, plan).total
    ):
        raise InputError(f"{run.path} has {total} steps, so there is no step {step}")

    epoch, before = start.epoch, start.steps_in_epoch + step - start.step - 1
    while before >= (steps := len(plan.epoch(epoch))):
        epoch, before = epoch + 1, before - steps
    rows = next(plan.steps(epoch, before)).rows.tolist()
    print(f"step {step}, in epoch {epoch}, has {len(rows)} rows", file=sys.stderr)
    try:
        for row in rows:
            cells = [row, *(task.describe(row) if task.describe else ())]
            print(*map(_on_one_line, cells), sep="\t", flush=True)
    except BrokenPipeError:  # As after `| head`. Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _on_one_line(cell: object) -> str:
    """Also keeps a text from steering the terminal."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], str(cell))
