"""Makes a run's plan from its settings, and says how it will use the ranks."""

import logging
from itertools import islice

import numpy as np

from common.data import Cutter, Plan
from common.runtime.errors import InputError
from common.settings import Settings
from common.training.task import Task

log = logging.getLogger(__name__)

_SAMPLED_STEPS, _STEPS_IN_FULL = 50, 5000
_MANY_PASSES = 1000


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
    limits = (settings.device_batch, settings.device_tokens)
    return plan, Cutter(
        plan.sides, settings.micro_batches, world_size, *limits, task.min_rows, task.repeats > 1
    )


def planned_ranks(settings: Settings) -> int:
    """Of the job that the flags describe."""
    return sum(settings.host_slots.values()) or (settings.nproc or 1) * settings.nodes[1]


def announce(plan: Plan, cutter: Cutter, in_full: bool = False) -> None:
    """Logs the micro-batches' sizes, their padding and the ranks' load, from the first steps."""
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


def _span(values: list[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)} to {max(values)}"


def warn_of_many_passes(plan: Plan, settings: Settings) -> None:
    """A preset's number of steps is for a large corpus, and a model would only learn a small one by heart."""
    if settings.max_steps and (passes := settings.max_steps // len(plan.epoch(0))) >= _MANY_PASSES:
        log.warning(
            "--max-steps %d passes over the %d training rows %d times. For so little data, give --epochs.",
            settings.max_steps,
            plan.rows,
            passes,
        )
