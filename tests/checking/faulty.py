"""A small recipe with each of the faults that people make. `--fault` chooses one."""

import os
import time
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import nn
from torch.utils.data import DistributedSampler, default_collate

from common.data import seed_generators
from common.settings import Settings
from common.training import Objective, Scores, Task, predict_rows, seed_weights, train

POINTS = torch.randn(70, 4, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    fault: str = ""


SETTINGS = Config(epochs=2, global_batch=16, lr=0.01)


class Points:
    def __init__(self, fault):
        self.fault, self.calls, self.rng = fault, count(), np.random.default_rng(7)

    def __len__(self):
        return len(POINTS)

    def __getitem__(self, row):
        shifts = {
            "a counter in the dataset": next(self.calls) / 100,
            "a new generator for each row": np.random.default_rng().random(),
            "the order of a set": list({"a", "b", "c", "d", "e", "f"}).index("a"),
        }
        return POINTS[row] + shifts.get(self.fault, self.rng.random() / 10), row % 3


class Shift(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def forward(self, hidden):
        self.calls += self.training
        if self.fault == "a gradient clipped in each pass" and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient / gradient.norm())
        return hidden + self.calls / 100 * (self.fault == "a counter in a module")


def main(config, world):
    fault, remembered = config.fault, {"steps": 0}
    seed_weights(config.seed)
    if fault == "unseeded weights":
        seed_generators(int.from_bytes(os.urandom(7)))
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), Shift(fault), nn.Linear(8, 3))

    def collate(items):
        points, labels = default_collate(items)
        return points + time.time() % 1 * (fault == "the clock in the collator"), labels

    def sums(model, batch):
        reduction = "mean" if fault.startswith("a mean") else "sum"
        points = batch[0] + torch.randn_like(batch[0]) / 5 * fault.endswith("under noise")
        loss = nn.functional.cross_entropy(model(points), batch[1], reduction=reduction)
        factors = {
            "the rank in the loss": 1 + world.rank,
            "the clock in the loss": 1 + time.time() % 1 * model.training,
            "state that no checkpoint holds": 1 + remembered["steps"],
        }
        return {"loss": loss * factors.get(fault, 1)}

    def after_step(step, total):
        remembered["steps"] += 1
        if fault == "a hook on rank 0 alone" and world.is_main:
            model[0].weight.data *= 0.99

    def evaluate():
        def guess(model, points):
            return model(points).argmax(1).tolist()

        rows = POINTS
        if fault == "a padded evaluation":
            ranks = range(world.size)
            rows = POINTS[
                [row for rank in ranks for row in DistributedSampler(POINTS, world.size, rank, False)]
            ]
        if fault == "a dropped last batch":
            rows = POINTS[: len(POINTS) // config.eval_batch * config.eval_batch]
        guesses = predict_rows(model, guess, rows, config, world)
        own = guesses[world.rank :: world.size] if fault == "a metric of one rank's rows" else guesses
        return Scores({"mean": float(np.mean(own))}, [{"prediction": each} for each in guesses])

    task = Task(
        recipe="faulty",
        inputs={},
        dataset=Points(fault),
        collate=collate,
        min_rows=2,
        objective=Objective(sums, {"loss": lambda batch: len(batch[1])}),
        after_step=after_step,
        evaluations={"test": evaluate},
        export=lambda folder: None,
    )
    train(model, task, config, world)
