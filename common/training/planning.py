"""A run's rows: its steps, what is left out of them, how far it has come, and their account."""

import logging
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from common.core import run
from common.data import Cutter, Draws, Plan, generators_restored
from common.data.ranks import digest_of
from common.files import account
from common.files.digest import digest_value
from common.files.results import ROW_ID
from common.files.text import read_text, split_lines
from common.runtime.atomic import write_text
from common.runtime.errors import InputError
from common.runtime.runs import holds_work, last_state, read_record, write_record
from common.settings import Settings
from common.settings.kinds import step_range
from common.training.diagnostics import unused_ranks_advice
from common.training.task import Task

log = logging.getLogger(__name__)

_SAMPLED_STEPS, _STEPS_IN_FULL = 50, 5000
_MANY_PASSES = 1000
EXCLUDED_ROWS = "the list of --exclude-rows"
"""Its name among a run's inputs."""

ACCOUNT, ROWS_RECORD = "data.txt", "rows.json"
# Each may be a request to an object store.
_SAMPLED_ROWS = 128
_LONGEST_CELL = 400


def make_plan(task: Task, settings: Settings, world_size: int) -> tuple[Plan, Cutter]:
    try:
        plan = Plan(
            len(task.dataset),
            global_batch=settings.global_batch,
            max_tokens=settings.max_tokens,
            seed=settings.seed,
            lengths=task.lengths,
            group_by_length=settings.group_by_length,
            weights=task.weights,
            drop_last=settings.drop_last,
            min_rows=task.min_rows,
            phases=task.phases,
            repeats=task.repeats,
        )
    except ValueError as error:
        raise InputError(f"can't plan the steps: {error}") from None
    if limit := settings.device_tokens:
        if plan.lengths is None:
            raise InputError(
                "--device-tokens needs rows with lengths, which this recipe's lack. Use --device-batch."
            )
        if plan.lengths[row := plan.lengths.argmax()] > limit:
            raise InputError(
                f"training row {row} has {plan.lengths[row]} tokens, over --device-tokens {limit}"
            )
    cut = settings.micro_batches, world_size, settings.device_batch, settings.device_tokens
    return plan, Cutter(plan.sides, *cut, task.min_rows, task.repeats > 1)


def announce(
    task: Task, plan: Plan, cutter: Cutter, settings: Settings, on_gpus: bool, in_full: bool = False
) -> None:
    """Logs the micro-batches' sizes, their padding and the ranks' load, and warns of what is wasteful."""
    epoch, ranks = plan.epoch(0), cutter.world_size
    cuts = [cutter.cut(step) for step in islice(epoch.steps(), _STEPS_IN_FULL if in_full else _SAMPLED_STEPS)]
    sides = [
        [np.ones((len(part), 1), int) if plan.sides is None else plan.sides[part.rows] for part in parts]
        for parts in cuts
    ]
    costs = [[len(part) * int(part.max(axis=0).sum()) for part in parts] for parts in sides]
    slowest = sum(max(sum(cost[rank::ranks]) for rank in range(ranks)) for cost in costs)
    log.info(
        "steps an epoch: %d; micro-batches a step: %s, of %s rows; ranks: %d, %.0f%% busy",
        len(epoch),
        _span([len(parts) for parts in cuts]),
        _span([len(part) for parts in cuts for part in parts]),
        ranks,
        100 * sum(map(sum, costs)) / (slowest * ranks),
    )
    if in_full:
        padding = 1 - sum(int(part.sum()) for parts in sides for part in parts) / sum(map(sum, costs))
        log.info("padding: %.1f%% of the tokens computed, in the first %d steps", 100 * padding, len(cuts))
    if in_full or epoch.dropped:
        log.info("rows dropped from each epoch: %d of %d", epoch.dropped, plan.rows)
    largest = max(len(part) * int(part.max()) for parts in sides for part in parts)
    if cutter.micro_batches and cutter.device_tokens and largest > cutter.device_tokens:
        log.warning(
            "--micro-batches decides the cut, and gives %d tokens at a time, over --device-tokens", largest
        )
    # A preset's number of steps is for a large corpus, and a model would only learn a small one by heart.
    if settings.max_steps and (passes := settings.max_steps // len(epoch)) >= _MANY_PASSES:
        log.warning(
            f"--max-steps {settings.max_steps} passes over the {plan.rows} training rows {passes} times."
            " For so little data, give --epochs."
        )
    if advice := unused_ranks_advice(plan, cutter, on_gpus, task.length_unit):
        log.warning("%s", advice)


def _span(values: list[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)} to {max(values)}"


@dataclass(kw_only=True)
class Progress(run.Progress):
    """The position in the plan, with what `train()` has to remember beside it."""

    total: int = 0
    best_score: float | None = None
    validations_since_best: int = 0
    validation_is_due: bool = False
    """A stop came before this step's validation had ended."""
    losses: dict[str, float] = field(default_factory=dict)
    """Of the steps since the last logged one. A checkpoint holds it, so that no stop hides a spike."""

    def note_loss(self, loss: float) -> None:
        if not math.isfinite(loss):  # Such a step gets a log entry of its own.
            return
        losses = self.losses
        losses["sum"], losses["steps"] = losses.get("sum", 0) + loss, losses.get("steps", 0) + 1
        if loss > losses.get("max", -math.inf):
            losses["max"], losses["max_step"] = loss, self.step

    def take_losses(self) -> dict[str, float]:
        """For a log entry."""
        losses, self.losses = self.losses, {}
        if not losses:
            return {}
        mean = losses["sum"] / losses["steps"]
        return {"loss_mean": mean, "loss_max": losses["max"], "loss_max_step": losses["max_step"]}

    def with_length(self, settings: Settings, plan: Plan) -> "Progress":
        """From this position to the end that the settings give, with no validation yet."""
        ahead = sum(len(plan.epoch(number)) for number in reversed(range(self.epoch, settings.epochs or 0)))
        total = settings.max_steps or self.step + ahead - self.steps_in_epoch
        return Progress(self.step, self.epoch, self.steps_in_epoch, total=total, losses=self.losses)


def plan_changes(stored: Mapping[str, Any], plan: Plan) -> list[str]:
    """The parts of a checkpoint's plan that are otherwise now."""
    return [name for name, value in stored.items() if plan.identity[name] != value]


class LeftOut:
    """`--skip-steps` and `--exclude-rows`. All other steps keep their numbers, rows and seeds.

    A step that keeps fewer than `min_rows` is skipped.
    """

    def __init__(self, settings: Settings, task: Task) -> None:
        self._steps, self._min_rows = list(map(step_range, settings.skip_steps)), task.min_rows
        path, count = settings.exclude_rows, len(task.dataset)
        rows, ids = _listed_rows(path) if path else ([], [])
        if rows and rows[-1] >= count:
            raise InputError(f"{path} lists row {rows[-1]}, but there are {count}, counted from 0")
        wanted, found = set(ids), {}
        if wanted:
            if not task.row_id:
                raise InputError(f"{path} lists rows by their ids, but this recipe's rows have only numbers")
            found = {row: its for row in range(count) if (its := task.row_id(row)) in wanted}
            if not (found or getattr(settings, "fold", None)):  # One fold may hold them all out.
                raise InputError(
                    f"no training row has one of the ids in {path}. Are they held out, or of other data?"
                )
        self._rows = np.array(sorted({*rows, *found}), np.int64)
        self._absent = len(wanted - set(found.values()))

    def note(self) -> None:
        if len(self._rows) or self._absent:
            absent = f"; {self._absent:,} more are listed, but held out or changed" * bool(self._absent)
            account.note(
                f"--exclude-rows leaves out {account.amount(len(self._rows), 'training row')}{absent}"
            )

    def applied(self, number: int, step: Draws) -> Draws:
        """What is left of step `number`, which may be nothing."""
        if any(number in steps for steps in self._steps):
            return step[:0]
        if not len(self._rows):
            return step
        kept = step[np.flatnonzero(~np.isin(step.rows, self._rows))]
        return kept if len(kept) >= self._min_rows else step[:0]


def as_inputs(settings: Settings) -> dict[str, str]:
    """By the rows themselves, so that the file may move or be saved again."""
    if not settings.exclude_rows:
        return {}
    rows, ids = _listed_rows(settings.exclude_rows)
    return {EXCLUDED_ROWS: digest_value([*rows, *ids])}


def _listed_rows(path: Path) -> tuple[list[int], list[str]]:
    """The numbers and the ids, one a line. A tab or # may follow, or after an id a CSV's other cells."""
    rows, ids = set(), set()
    # Only ASCII counts here, and this encoding takes any byte that a spreadsheet may have put behind it.
    for number, line in enumerate(split_lines(read_text(path, "iso-8859-15")), 1):
        cell = line.strip().partition("\t")[0].partition("#")[0].strip('" ')
        if ROW_ID.fullmatch(first := re.split('[",;]', cell)[0]):
            ids.add(first)
        elif cell.isascii() and cell.isdecimal() and len(cell) < 19:
            rows.add(int(cell))
        elif cell:
            raise InputError(
                f"{path}, line {number}: expected one row's number, from 0, or its id, not {cell[:40]!r}"
            )
    if not (rows or ids):
        raise InputError(f"{path} lists no rows, apart from any that a # comes before")
    return sorted(rows), sorted(ids)


@contextmanager
def own_account() -> Iterator[None]:
    """Ends the account with the run, however that ends, so that no note reaches the process's next run."""
    try:
        yield
    finally:
        account.take()


def account_for_rows(folder: Path, task: Task, plan: Plan, settings: Settings) -> None:
    """Refuses a resume with other rows, prints the first row, and stores the account. Call it on rank 0."""
    with generators_restored():
        sample = check_same_rows(folder, task, plan, settings)
        note_first_row(task)
    write_text(folder / ACCOUNT, "".join(f"{_on_one_line(line)}\n" for line in account.take()))
    if sample or not holds_work(folder):
        write_record(folder / ROWS_RECORD, {"rows": plan.rows, "sample": sample})


def check_same_rows(folder: Path, task: Task, plan: Plan, settings: Settings) -> str | None:
    """Refuses other rows than the run in `folder` has had, if any. Returns the digest of their sample.

    The digests of the files don't show that: a mended reader may give other rows for the same files.
    """
    sample = _sample_digest(task)
    if not holds_work(folder):
        return sample
    # Every checkpoint has the count, the lengths and the weights. Older runs have no sample.
    before = last_state(folder).get("plan", {})
    recorded = read_record(folder / ROWS_RECORD)["sample"] if (folder / ROWS_RECORD).exists() else None
    changed = [name for name in ("lengths", "weights") if before and before[name] != plan.identity[name]]
    if before.get("rows", plan.rows) != plan.rows:
        reason = f"there were {before['rows']} rows, and there are now {plan.rows}"
    elif changed:
        reason = f"their {' and '.join(changed)} have changed"
    # Code that the user has accepted may describe the same rows in other words.
    elif recorded and sample and recorded != sample and not settings.accept_new_code:
        reason = "their content has changed"
    else:
        return sample
    raise InputError(
        f"the same data now gives other training rows than {folder} has had: {reason}. To go on from it with"
        f" these rows, use {shlex.join(['--fork', str(folder)])} and a new --out."
    )


def _sample_digest(task: Task) -> str | None:
    """Of evenly spaced rows, as the task describes them. None if it does not, or not alike each time.

    The loaded rows would not do, since decoding and augmentation round otherwise on other machines.
    """

    def digest() -> str:
        rows = np.unique(np.linspace(0, len(task.dataset) - 1, _SAMPLED_ROWS).astype(int)).tolist()
        # A cell may be a path, and the data may move.
        return digest_of([[cell.rpartition("/")[2] for cell in described(task, row)] for row in rows])

    try:
        return first if task.describe and (first := digest()) == digest() else None
    except Exception as error:  # If the row itself is at fault, its step will say so.
        log.warning("the rows can't be described, so a resume does not compare their content: %s", error)
        return None


def note_first_row(task: Task) -> None:
    """Ends the account with the number of training rows, and the first as the model sees it."""
    text = account.amount(len(task.dataset), "training row")
    with suppress(Exception):  # As above.
        if cells := list(map(_on_one_line, task.first_row)) or described(task, 0):
            shown = (cell if len(cell) <= _LONGEST_CELL else f"{cell[:_LONGEST_CELL]} ..." for cell in cells)
            text += f". The first, as the model sees it: {' | '.join(shown)}"
    account.note(text)


def described(task: Task, row: int) -> list[str]:
    """A training row's texts or file name, each fit for one line of a terminal."""
    return [_on_one_line(cell) for cell in task.describe(row)] if task.describe else []


def _on_one_line(cell: object) -> str:
    """Also keeps a text from steering the terminal."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], str(cell))
