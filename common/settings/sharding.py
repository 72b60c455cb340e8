"""The settings that spread a model over the processes."""

from dataclasses import dataclass

from common.runtime.errors import InputError
from common.settings.kinds import Free, own_part


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """For a model that does not fit one GPU with its gradients and optimizer state."""

    shard: Free[bool] = False
    """Spread the weights, gradients and optimizer state over the processes, by torch's FSDP2. With --exact
    it is part of the run; without, a resume may turn it on or off."""
    shard_within_nodes: Free[bool] = False
    """With --shard: give each node a whole model to spread over its own processes, so that only gradients
    cross the network."""

    def sharding(self) -> "Sharding":
        """These settings alone. One that a recipe declares again is that recipe's own to act on."""
        return own_part(self, Sharding)

    def check_sharding(self) -> None:
        given = self.sharding()
        if given.shard_within_nodes and not given.shard:
            raise InputError("--shard-within-nodes needs --shard")
