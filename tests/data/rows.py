"""Datasets in a module of their own, which spawned workers can import, and ranks simulated in turn."""

import random
from itertools import islice

import numpy as np
import torch

from common.data import make_loader


class Augmented:
    """Each row comes with a number from each of the three generators."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return row, torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()


class Sized:
    """Gives back its index, which in a phase with a size is (row, size)."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class KnowsEpoch(Sized):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        return self.epoch


class Counting(torch.utils.data.IterableDataset):
    """Of unknown length. It splits itself over workers, and shuffles with the global generator."""

    def __init__(self, size, shuffle=False):
        self.size, self.shuffle = size, shuffle

    def __iter__(self):
        rows = random.sample(range(self.size), self.size) if self.shuffle else range(self.size)
        worker = torch.utils.data.get_worker_info()
        return iter(rows[worker.id :: worker.num_workers] if worker else rows)


def with_noise(row):
    return row, random.random()


def simulated(dataset, world_size, **options):
    return [
        make_loader(dataset, rank=rank, world_size=world_size, collate_fn=list, **options)
        for rank in range(world_size)
    ]


def steps_of(loaders, limit=None):
    """One pass of all ranks: the items of each step, without fillers."""
    passes = [[batch if loader.weight else [] for batch in islice(loader, limit)] for loader in loaders]
    return [sorted(item for batch in step for item in batch) for step in zip(*passes, strict=True)]


def flat(lists):
    return [item for items in lists for item in items]
