"""Says before the first step when ranks will idle, or have too little work to gain from their number."""

import logging
from itertools import islice
from statistics import median_low

from common.data import Cutter, Plan

log = logging.getLogger(__name__)

_SAMPLED_STEPS = 9
# Rules of thumb. With less than this at a time, a GPU is bound by launching kernels, not by running them.
_LEAST_ROWS, _LEAST_TOKENS = 16, 1024


def warn_of_unused_ranks(plan: Plan, cutter: Cutter, on_gpus: bool, length_unit: str) -> None:
    if advice := unused_ranks_advice(plan, cutter, on_gpus, length_unit):
        log.warning("%s", advice)


def unused_ranks_advice(plan: Plan, cutter: Cutter, on_gpus: bool, length_unit: str = "tokens") -> str | None:
    """The cause, and the flags that help. It judges a typical step, since an epoch's last may be short."""
    ranks = cutter.world_size
    if ranks == 1:
        return None
    steps = list(islice(plan.epoch(0).steps(), _SAMPLED_STEPS))
    if len(steps) > 1 and len(steps) == len(plan.epoch(0)):
        steps.remove(min(steps, key=len))
    rows = median_low(map(len, steps))
    count = median_low(len(cutter.cut(step)) for step in steps)
    size_flag = "--max-tokens" if plan.max_tokens else "--global-batch"

    if idle := -count % ranks:
        when = "will idle" if count < ranks else "will idle during each step's last micro-batch"
        enough = count + idle
        if enough * cutter.min_rows > rows:
            return (
                f"{idle} of {ranks} ranks {when}: a step's {rows} rows make only {count} micro-batches."
                f" Use fewer processes (--nproc), or in a new run raise {size_flag}."
            )
        return (
            f"{idle} of {ranks} ranks {when}, since a step has {count} micro-batches. Use a number of"
            f" processes (--nproc) that divides {count}, or in a new run --micro-batches {enough}."
        )
    if plan.lengths is None:
        work, least, described = rows, _LEAST_ROWS, f"{rows} rows"
    else:
        work = median_low(int(plan.lengths[step.rows].sum()) for step in steps)
        least, described = _LEAST_TOKENS, f"{rows} rows ({work} {length_unit})"
    if on_gpus and work < least * ranks:
        return (
            f"a step's {described} are too few to keep {ranks} GPUs busy, and {max(1, work // least)} would"
            f" likely be as fast. Use fewer (--nproc), or in a new run raise {size_flag}, and --lr with it."
        )
    return None
