"""Gets a recipe's model and task without training, and computes chosen rows with the noise turned off."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import nn

from common.data import Draws, Share, ShareLoader
from common.runtime.errors import InputError
from common.settings import Settings
from common.training import Stepper, Task
from common.training.checkpoints import copy_to_cpu
from common.training.evaluation import evaluating
from common.world import World


class _Handed(BaseException):
    """Leaves a recipe's `main` with what it has handed to `train`."""


def task_of(module_name: str, settings: Settings, world: World) -> tuple[nn.Module, Task]:
    module = importlib.import_module(module_name)
    if hasattr(module, "build_task"):
        return module.build_task(settings, world)

    # A short script has only a `main`, and so has a recipe that was copied from release 0.1.
    def hand_over(model: nn.Module, task: Task, *_: Any, **__: Any) -> NoReturn:
        raise _Handed(model, task)

    try:
        if hasattr(module, "train"):
            with patch.object(module, "train", hand_over):
                module.main(settings, world)
    except _Handed as handed:
        model, task = handed.args
        return model, task
    raise InputError(f"{module_name} has no build_task, and no main that calls common.training's train")


def share_of(loader: ShareLoader, step: Draws, parts: Sequence[Draws], world: World) -> Share:
    """This rank's share of a step that is cut into these parts."""
    (share,) = loader.shares([step], lambda _: list(parts), world.rank, world.size)
    return share


@contextmanager
def undone(stepper: Stepper) -> Iterator[None]:
    """Afterwards, all that a checkpoint would hold is as it was."""
    before = copy_to_cpu(stepper.state_dict())
    yield
    stepper.load_state_dict(before)


@contextmanager
def without_noise(model: nn.Module) -> Iterator[None]:
    """Turns off dropout and BatchNorm's use of the batch. What a recipe draws itself stays random."""
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    with evaluating(model), torch.backends.cudnn.flags(enabled=False):
        yield
