"""`samestep rows`: the rows of one step, worked out from the plan without training."""

import re
import sys
from contextlib import suppress

from common.data import Plan
from common.errors import InputError
from common.runs import FORK_RECORD, read_record
from common.settings import Settings
from common.training.progress import Progress
from common.training.run_folder import RunFolder
from common.training.task import Task


def print_rows(step: int, plan: Plan, task: Task, settings: Settings) -> None:
    run, start = RunFolder(task.recipe, settings, task.inputs), Progress()
    if changes := run.changes():
        raise InputError(f"these are not the data and settings of {run.path}:\n  " + "\n  ".join(changes))
    if (run.path / FORK_RECORD).exists():
        fork = read_record(run.path / FORK_RECORD)
        if step <= fork["step"]:
            raise InputError(f"step {step} came before the fork, so ask {fork['parent']}")
        start = Progress(step=fork["step"], epoch=fork["epoch"], steps_in_epoch=fork["steps_in_epoch"])
    if step > (total := start.with_length(settings, plan).total):
        raise InputError(f"{run.path} has {total} steps, so there is no step {step}")

    epoch, before = start.epoch, start.steps_in_epoch + step - start.step - 1
    while before >= (steps := len(plan.epoch(epoch))):
        epoch, before = epoch + 1, before - steps
    rows = next(plan.steps(epoch, before)).rows.tolist()
    print(f"step {step}, in epoch {epoch}, has {len(rows)} rows", file=sys.stderr)
    with suppress(BrokenPipeError):  # As after `| head`.
        for row in rows:
            cells = [row, *(task.describe(row) if task.describe else ())]
            print(*map(_on_one_line, cells), sep="\t", flush=True)


def _on_one_line(cell: object) -> str:
    """Also keeps a text from steering the terminal."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], str(cell))
