"""Datasets with generators of their own, in each of the places where people keep one."""

import random
from functools import partial

import numpy as np
import torch

MODULE_GENERATOR = np.random.default_rng(7)
GENERATORS = {
    "numpy": (lambda: np.random.default_rng(7), np.random.Generator.random),
    "philox": (lambda: np.random.Generator(np.random.Philox(7)), np.random.Generator.random),
    "legacy": (lambda: np.random.RandomState(7), np.random.RandomState.rand),
    "python": (lambda: random.Random(7), random.Random.random),
    "torch": (torch.Generator, lambda own: torch.rand((), dtype=torch.float64, generator=own).item()),
}


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, row):
        return row, self.draw()


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.default_rng(7)

    def __call__(self):
        return self.rng.random()


class OfTheClass:
    rng = np.random.default_rng(7)

    def __call__(self):
        return self.rng.random()


class Lazy:
    rng = None

    def __call__(self):
        self.rng = self.rng or np.random.default_rng()
        return self.rng.random()


class Opaque:
    """As a generator inside a C library is: only its owner can seed it."""

    state = 1

    def set_row_seed(self, seed):
        self.state = seed

    def __call__(self):
        self.state = (self.state * 6364136223846793005 + 1) % 2**64
        return self.state


def in_a_closure():
    rng = np.random.default_rng(7)
    return lambda: rng.random()


def in_containers():
    held = {"steps": [(None, Slotted())]}
    return lambda: held["steps"][0][1]()


def albumentations():
    import albumentations as A

    compose = A.Compose([A.RandomCrop(4, 4), A.OneOf([A.GaussNoise(p=1), A.RandomGamma(p=1)], p=1)], seed=7)
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    return lambda: compose(image=image)["image"].tobytes()


def monai():
    from monai.transforms import Compose, RandGaussianNoise

    compose = Compose([RandGaussianNoise(prob=1)])
    return lambda: compose(np.zeros((1, 2))).sum().item()


HOLDERS = {
    **{name: lambda pair=pair: partial(pair[1], pair[0]()) for name, pair in GENERATORS.items()},
    "a bound method": lambda: np.random.default_rng(7).random,
    "a module's variable": lambda: lambda: MODULE_GENERATOR.random(),
    **{make.__name__: make for make in (Slotted, OfTheClass, Lazy, Opaque)},
    **{make.__name__: make for make in (in_a_closure, in_containers, albumentations, monai)},
}
