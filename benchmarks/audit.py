"""What an exact run's audit costs, on two processes with one micro-batch each, where it costs the most.

Every third step is audited here, and the time that those take more is spread over the usual 200 steps.
"""

import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks import ddp
from benchmarks.loop import MODELS, ROWS_PER_RANK, loss
from common.core import Run, audit
from common.world import join

EVERY, AUDITS = 3, 7


def main(_: Path) -> None:
    ddp.on_two_processes("benchmarks.audit")


if __name__ == "__main__":
    world, usual, audit.AUDIT_STEPS = join("cpu"), audit.AUDIT_STEPS, EVERY
    for name, (build, rows) in MODELS.items():
        model, times = build(), []
        optimizer, size = torch.optim.AdamW(model.parameters(), fused=True), ROWS_PER_RANK * world.size
        run = Run(model, optimizer, rows, size, micro_batches=world.size, exact=True, world=world)
        for step in run.steps(max_steps=1 + EVERY * AUDITS):
            optimizer.zero_grad()
            for batch in step:
                step.backward(loss(model, batch, "mean"))
            optimizer.step()
            times.append(time.perf_counter())
        seconds = [end - start for start, end in pairwise(times)]
        audited = statistics.median(seconds[EVERY - 1 :: EVERY])
        del seconds[EVERY - 1 :: EVERY]
        ratio = audited / statistics.median(seconds)
        if world.is_main:
            print(
                f"{name}: an audited step takes {ratio:.2f} steps' time, {(ratio - 1) / usual:.2%} of a run"
            )
    world.close()
