"""`--sync-bn`: BatchNorm's statistics over what all ranks compute at once.

torch's layer reads the ranks' row counts on the host, so a step waits for the GPU in every one of them.
"""

import importlib

from torch import nn

from common.runtime.errors import InputError
from common.world import World
from recipes.imagenet.config import Config
from recipes.imagenet.model import Classifier
from recipes.imagenet.phases import parse_phases


def synchronise_norms(model: Classifier, config: Config, world: World) -> None:
    # The ranks meet in every BatchNorm, so each needs as many micro-batches as the others.
    least_rows = 2 * (config.micro_batches or world.size)
    too_small = any(batch < least_rows for batch, _ in parse_phases(config).values())
    if (config.micro_batches or 0) % world.size or too_small or (config.device_batch or 4) < 4:
        raise InputError(
            f"--sync-bn needs the same number of micro-batches on all {world.size} ranks, with 2 images"
            " or more in each. See --micro-batches, --global-batch and --device-batch."
        )
    if world.device.type != "cuda":
        raise InputError("--sync-bn needs CUDA: torch has no synchronised BatchNorm for the CPU")
    if world.size > 1 and not world.has_process_group:
        raise InputError(f"--sync-bn does not work through {world.engine}; use torchrun or Accelerate")
    model.network = with_synchronised_norms(model)


def with_synchronised_norms(model: Classifier) -> nn.Module:
    if model.card.architecture.startswith("timm/"):
        # Its norms may hold the activation, which torch's converter would drop.
        return importlib.import_module("timm.layers").convert_sync_batchnorm(model.network)
    return nn.SyncBatchNorm.convert_sync_batchnorm(model.network)
