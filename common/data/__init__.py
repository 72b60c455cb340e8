"""Data loading that gives the same training steps on any number of processes.

Start with `make_loader`. To see how it works, read these modules in order:

    order       Random numbers and permutations, as pure functions of a seed and a position.
    drawing     Which row of the dataset an epoch visits at each position.
    plan        Which rows form each optimizer step. It knows neither rank nor world size.
    batching    How a step is cut into micro-batches, which the ranks take in turn.
    fetching    Reads and collates one micro-batch, each row under a seed of its own.
    shares      Loads one rank's micro-batches of each step.
    loader      `make_loader`, which puts those together.

A "row" is one example of the dataset. `samplers` and `retrofit` serve code that builds its own DataLoader,
and `store` reads `shards` from an object store. Without that, this folder needs only torch and NumPy. It
installs alone as `samestep_data`, and works when copied.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batching import Cutter
    from .drawing import Draws, Mixture, class_balanced_weights, mixing_weights
    from .epochs import set_epoch
    from .fetching import MicroBatch, read_ahead
    from .loader import Loader, make_loader
    from .locks import build_once, one_at_a_time
    from .order import Purpose, key, permute
    from .plan import Phase, Plan
    from .retrofit import distribute
    from .samplers import (
        BucketBatchSampler,
        DistributedProxySampler,
        DistributedSampler,
        DistributedWeightedRandomSampler,
    )
    from .seeding import generators_restored, seed_generators
    from .shard_index import index_shards, write_shards
    from .shards import TarShards
    from .shares import Share, ShareLoader, to_device
    from .streams import shard_batches
    from .synthetic import SyntheticDataset

__version__ = "0.1.0"

__all__ = [
    "BucketBatchSampler",
    "Cutter",
    "DistributedProxySampler",
    "DistributedSampler",
    "DistributedWeightedRandomSampler",
    "Draws",
    "Loader",
    "MicroBatch",
    "Mixture",
    "Phase",
    "Plan",
    "Purpose",
    "Share",
    "ShareLoader",
    "SyntheticDataset",
    "TarShards",
    "build_once",
    "class_balanced_weights",
    "distribute",
    "generators_restored",
    "index_shards",
    "key",
    "make_loader",
    "mixing_weights",
    "one_at_a_time",
    "permute",
    "read_ahead",
    "seed_generators",
    "set_epoch",
    "shard_batches",
    "to_device",
    "write_shards",
]

# The modules that define those names, each after the ones that it imports.
_MODULES = (
    *("order", "locks", "drawing", "plan", "batching", "seeding", "epochs", "fetching", "shares"),
    *("shard_index", "shards", "synthetic", "streams", "loader", "samplers", "retrofit"),
)


def _import_on_first_use(name: str) -> Any:
    """Importing torch takes seconds, and a command line that only needs `environment` should not wait."""
    if name in __all__:
        for module_name in _MODULES:
            module = import_module(f".{module_name}", __name__)
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    if name.isidentifier() and not name.startswith("_") and find_spec(f".{name}", __name__):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _import_on_first_use
