"""Makes a run's plan from its settings, and says how it will use the ranks."""

import logging
from itertools import islice

import numpy as np

from common.data import Cutter, Plan
from common.errors import InputError
from common.settings import Settings
from common.training.task import Task

log = logging.getLogger(__name__)

_SAMPLED_STEPS = 50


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
    return plan, Cutter(plan.sides, settings.micro_batches, world_size, *limits, task.min_rows)


def announce(plan: Plan, cutter: Cutter) -> None:
    """Logs the micro-batches' sizes and the ranks' load, from the first steps."""
    cuts = [cutter.cut(step) for step in islice(plan.epoch(0).steps(), _SAMPLED_STEPS)]
    ranks, lengths = cutter.world_size, plan.lengths
    costs = [
        [len(part) * (1 if lengths is None else int(lengths[part.rows].max())) for part in parts]
        for parts in cuts
    ]
    slowest = sum(max(sum(cost[rank::ranks]) for rank in range(ranks)) for cost in costs)
    log.info(
        "steps an epoch: %d; micro-batches a step: %s, of %s rows; ranks: %d, %.0f%% busy",
        len(plan.epoch(0)),
        _span([len(parts) for parts in cuts]),
        _span([len(part) for parts in cuts for part in parts]),
        ranks,
        100 * sum(map(sum, costs)) / (slowest * ranks),
    )
    largest = int(np.max([max(cost) for cost in costs]))
    if cutter.micro_batches and cutter.device_tokens and largest > cutter.device_tokens:
        log.warning(
            "--micro-batches decides the cut, and gives %d tokens at a time, over --device-tokens", largest
        )


def _span(values: list[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)} to {max(values)}"
