"""`Run` and `train()` beside a bare loop. Under torchrun, that is plain DDP, and exact runs join in.

All have random inputs, fused AdamW, clipping, and one thread for each process.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.timed_run import timed
from benchmarks.turns import Length, compare
from common.core import Run
from common.data import SyntheticDataset
from common.settings import Settings
from common.training import Objective, Task, train
from common.world import World, join

ROWS_PER_RANK, WARM_UP, STEPS, ROUNDS = 32, 2, 5, 7


def minilm() -> nn.Module:
    sizes: Any = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))


MODELS: Any = {
    "MiniLM-L6, 16 tokens": (minilm, SyntheticDataset(10_000, [16], 2, dtype=torch.long, high=30_000)),
    "ResNet-18, 64 pixels": (torchvision.models.resnet18, SyntheticDataset(10_000, [3, 64, 64])),
}


def loss(model: nn.Module, batch: list[Tensor], reduction: str) -> Tensor:
    output = model(batch[0])
    return nn.functional.cross_entropy(getattr(output, "logits", output), batch[1], reduction=reduction)


def bare(build: Callable[[], nn.Module], rows: SyntheticDataset, world: World, _: int) -> float:
    model = nn.parallel.DistributedDataParallel(build()) if world.size > 1 else build()
    optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), []
    for __, batch in zip(range(WARM_UP + STEPS), DataLoader(rows, ROWS_PER_RANK, shuffle=True), strict=False):
        optimizer.zero_grad()
        loss(model, batch, "mean").backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.perf_counter())
    return STEPS * ROWS_PER_RANK * world.size / (times[-1] - times[WARM_UP - 1])


def with_run(
    build: Callable[[], nn.Module], rows: SyntheticDataset, world: World, exact: bool, _: int
) -> float:
    model, times = build(), []
    optimizer, size = torch.optim.AdamW(model.parameters(), fused=True), ROWS_PER_RANK * world.size
    run = Run(model, optimizer, rows, size, micro_batches=world.size, exact=exact, world=world)
    for step in run.steps(max_steps=WARM_UP + STEPS):
        optimizer.zero_grad()
        for batch in step:
            step.backward(loss(model, batch, "mean"))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.perf_counter())
    torch.use_deterministic_algorithms(False)
    return STEPS * size / (times[-1] - times[WARM_UP - 1])


def with_train(
    build: Callable[[], nn.Module], rows: SyntheticDataset, world: World, exact: bool, _: int
) -> float:
    objective = Objective(
        lambda model, batch: {"loss": loss(model, batch, "sum")}, {"loss": lambda batch: len(batch[1])}
    )
    task = Task(recipe="benchmark", inputs={}, dataset=rows, objective=objective, export=lambda _: None)
    torch.use_deterministic_algorithms(exact)
    size: Any = {"global_batch": ROWS_PER_RANK * world.size, "micro_batches": world.size, "exact": exact}
    trained_on, seconds = timed(
        lambda out: train(build(), task, Settings(out=Path(out), max_steps=99, **size), world),
        Length(WARM_UP, STEPS),
    )
    torch.use_deterministic_algorithms(False)
    return len(trained_on) / seconds


def main(_: Path) -> None:
    world = join("cpu")
    for name, (build, rows) in MODELS.items():
        contenders = {
            f"{name}: bare": partial(bare, build, rows, world),
            "Run": partial(with_run, build, rows, world, False),
            "train()": partial(with_train, build, rows, world, False),
        }
        if world.size > 1:
            contenders["Run, exact"] = partial(with_run, build, rows, world, True)
            contenders["train(), --exact"] = partial(with_train, build, rows, world, True)
        compare(contenders, ROUNDS, "rows a second", prints=world.is_main)
    world.close()


if __name__ == "__main__":
    main(Path())
