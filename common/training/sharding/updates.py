"""Refuses an optimizer that can't update shards, or under `--exact` one whose bits depend on their cut."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.runtime.errors import InputError
from common.training.pieces import is_sharded

# Each rounds a value alike wherever it lies in a tensor. A reduction does not. Nor does a fused kernel or a
# general power, which take a tensor's last values through other code than the rest.
_SAFE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "sqrt", "rsqrt", "lerp", "addcmul", "addcdiv"),
    *("abs", "sign", "sgn", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "masked_fill"),
    *("copy", "to_copy", "clone", "detach", "alias", "zero", "fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}


@contextmanager
def checked_update(optimizer: Optimizer, exact: bool) -> Iterator[None]:
    name = type(optimizer).__name__
    try:
        with _SameOnAnyShards(name) if exact else nullcontext():
            yield
    except RuntimeError as error:
        if not re.search("DTensor|sharding", str(error), re.IGNORECASE):
            raise
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"--shard refuses {name}, which can't update torch's DTensors: {cause}") from None
    state = tree_leaves(list(optimizer.state.values()))
    if any(isinstance(each, Tensor) and not is_sharded(each) and each.ndim for each in state):
        raise InputError(
            f"--shard refuses {name}, whose state has plain tensors, of which only rank 0's would be saved."
            " Make them from their parameter, as `torch.zeros_like(parameter)` does."
        )


class _SameOnAnyShards(TorchDispatchMode):
    """Watches each operation of an update."""

    def __init__(self, optimizer: str) -> None:
        super().__init__()
        self._name = optimizer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removeprefix("_foreach_").strip("_")
        is_square = name == "pow" and isinstance(args[1], int | float) and args[1] == 2
        if name not in _SAFE and not is_square and any(map(is_sharded, tree_leaves(args))):
            raise InputError(
                f"--exact with --shard refuses {self._name}, whose `{name}` gives other bits on other shards."
                " It takes an optimizer that does plain arithmetic on each value, with no fused=True."
            )
        return func(*args, **(kwargs or {}))
