"""Run under torchrun: other people's loops around our samplers. Each rank writes the rows that it saw."""

import json
import sys
from pathlib import Path

import ignite.distributed as idist
import lightning
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, RandomSampler

from common import data

ROWS, EPOCHS = range(22), 3
LOADERS = {
    "sampler": lambda: DataLoader(ROWS, 4, sampler=data.DistributedSampler(ROWS)),
    "weighted": lambda: DataLoader(ROWS, 4, sampler=data.DistributedWeightedRandomSampler(ROWS, ROWS)),
    "proxy": lambda: DataLoader(ROWS, 4, sampler=data.DistributedProxySampler(RandomSampler(ROWS))),
    "distribute": lambda: data.distribute(DataLoader(ROWS, 4, shuffle=True)),
    "buckets": lambda: DataLoader(ROWS, batch_sampler=data.BucketBatchSampler(ROWS, 8, lengths=ROWS)),
    "loader": lambda: data.make_loader(ROWS, 8),
}


def plain(name, seen):
    model, loader = DistributedDataParallel(torch.nn.Linear(1, 1)), LOADERS[name]()
    for epoch in range(EPOCHS):
        for rows in loader:
            model(rows[:, None].float()).mean().backward()
            seen[epoch] += rows.tolist()


def ignite(name, seen):
    model = idist.auto_model(torch.nn.Linear(1, 1))
    engine = Engine(lambda engine, rows: model(rows[:, None].float()).mean().backward())
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: seen[engine.state.epoch - 1].extend(engine.state.batch.tolist())
    )
    engine.run(LOADERS[name](), max_epochs=EPOCHS)


def in_lightning(name, seen):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, rows):
            seen[self.current_epoch] += rows.tolist()
            return self.layer(rows[:, None].float()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return LOADERS[name]()

    # Lightning leaves a DistributedSampler alone, but would put a sampler of its own into a batch sampler.
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": name != "buckets"}
    lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, barebones=True, **options).fit(Module())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    report = {}
    for loop in (plain, ignite, in_lightning):
        for name in LOADERS:
            loop(name, report.setdefault(loop.__name__, {}).setdefault(name, [[] for _ in range(EPOCHS)]))
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
