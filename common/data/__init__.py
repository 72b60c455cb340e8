"""Data loading that gives the same steps on any number of processes.

This folder needs only torch and NumPy, and works when copied into another project.
"""

from .batching import Cutter
from .drawing import Draws
from .drop_in.buckets import BucketBatchSampler
from .drop_in.proxy import DistributedProxySampler
from .drop_in.retrofit import distribute
from .drop_in.samplers import DistributedSampler, DistributedWeightedRandomSampler
from .loader import Loader, make_loader
from .once import build_once, one_at_a_time
from .order import Purpose, key
from .phases import Phase
from .plan import Plan
from .seeding import seed_generators
from .shard_index import index_shards, write_shards
from .shards import TarShards
from .shares import MicroBatch, Share, ShareLoader
from .streams import shard_batches
from .synthetic import SyntheticDataset
from .weights import class_balanced_weights, mixing_weights
from .wrappers import set_epoch

__all__ = [
    "BucketBatchSampler",
    "Cutter",
    "DistributedProxySampler",
    "DistributedSampler",
    "DistributedWeightedRandomSampler",
    "Draws",
    "Loader",
    "MicroBatch",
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
    "index_shards",
    "key",
    "make_loader",
    "mixing_weights",
    "one_at_a_time",
    "seed_generators",
    "set_epoch",
    "shard_batches",
    "write_shards",
]
