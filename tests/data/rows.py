"""Datasets in a module of their own, which spawned workers can import."""

import random

import numpy as np
import torch


class Augmented:
    """Each row comes with a number from each of the three generators."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return row, torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()
