"""`--shard`: torch's FSDP2, with the promises kept. Only a run with that flag imports this folder."""

from common.training.sharding.stepper import ShardedStepper
from common.training.sharding.units import Units, shard_model

__all__ = ["ShardedStepper", "Units", "shard_model"]
