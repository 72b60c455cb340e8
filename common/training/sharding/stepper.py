"""The optimizer step of a model whose weights, gradients and optimizer state are sharded."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.core.pieces import is_sharded, whole
from common.core.state import Stateful
from common.data import MicroBatch, Share
from common.runtime.errors import InputError
from common.settings import Settings
from common.training.losses import MeanOfSums
from common.training.sharding.collectives import Collectives, give_zeros_to_unused
from common.training.sharding.evaluating import Evaluator
from common.training.sharding.units import Unit, Units
from common.training.step import Stepper
from common.training.task import Objective, WholeStepObjective
from common.world import World

_TORCH = Path(torch.__file__).parent
# Each rounds a value alike wherever it lies in a tensor. A reduction does not. Nor does a fused kernel or a
# general power, which take a tensor's last values through other code than the rest.
_SAFE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "sqrt", "rsqrt", "lerp", "addcmul", "addcdiv"),
    *("abs", "sign", "sgn", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "masked_fill"),
    *("copy", "to_copy", "clone", "detach", "alias", "zero", "fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}


class ShardedStepper(Stepper):
    """As `Stepper`, for the `units` that `shard_model` has made, before the optimizer was."""

    def __init__(
        self,
        units: Units,
        optimizer: torch.optim.Optimizer,
        objective: Objective | WholeStepObjective,
        settings: Settings,
        world: World,
        state: Mapping[str, Stateful] | None = None,
    ) -> None:
        self._units = units
        super().__init__(units.model, optimizer, objective, settings, world, state)

    def _prepare_passes(self) -> None:
        units, settings, world = self._units, self.settings, self.world
        if not (isinstance(self.loss, MeanOfSums) and isinstance(self.objective, Objective)):
            raise InputError("--shard refuses a whole-step loss, whose ranks take unlike numbers of passes")
        self._reducer = self._collectives = Collectives(units, world, settings.exact)
        self.loss.sums = partial(self._through_root, self.loss.sums)
        self._evaluator = Evaluator(units, world)
        self._gathered: set[nn.Parameter] = set()
        for unit in units.all:
            unit.module.register_forward_pre_hook(partial(self._note_gathered, unit))
        if settings.compile:
            for block in units.blocks:
                _compile(block.module, dynamic=None if self.objective.steady_shapes else True)
        # Where each node has a copy of the model, one copy is enough to save.
        self.writers = units.group.writers if world.rank < units.group.mesh.size() else None

    def _note_gathered(self, unit: Unit, *_: Any) -> None:
        if torch.is_grad_enabled():
            self._gathered.update(each for each in unit.parameters if each.requires_grad)

    def _through_root(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        self._gathered.clear()
        # Within the pass, FSDP would keep this gather's buffer until the first block's has arrived.
        self._units.root.module.unshard()
        sums = self._units.root.module(partial(function, *arguments))
        give_zeros_to_unused(self._gathered, sums)
        return sums

    def _to_inspect(self, share: Share) -> dict[int, MicroBatch]:
        """Every rank computes every micro-batch."""
        return {i: part for theirs in self.world.gather(share.micro_batches) for i, part in theirs.items()}

    def _lone_pass(self) -> AbstractContextManager[None]:
        return self._collectives.lone_pass()

    def _update(self, lr: float) -> None:
        with _checked_update(self.optimizer, self.settings.exact):
            super()._update(lr)
        self.model.zero_grad()  # Their room goes to the copy that a save makes, or to an evaluation.

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating(), self._evaluator.open():
            yield

    def changing_weights(self) -> AbstractContextManager[None]:
        return self._evaluator.paused()

    @contextmanager
    def whole_on_main(self) -> Iterator[None]:
        with self._evaluator.paused():
            modules = self.model.modules()
            places = [(m, name, p) for m in modules for name, p in m._parameters.items() if p is not None]
            copies = {shards: self._copy_on_main(shards) for shards in self.model.parameters()}
            if not self.world.is_main:
                yield
                return
            try:
                for module, name, shards in places:
                    module._parameters[name] = copies[shards]
                yield
            finally:
                for module, name, shards in places:
                    module._parameters[name] = shards

    def _copy_on_main(self, shards: nn.Parameter) -> nn.Parameter | None:
        with self.world.pulse.meeting():
            values = whole(shards)
        if not self.world.is_main:
            return None
        # `lora_merged` then needs no second copy.
        is_in_half = any(layer.weight is shards for layer in self.base.in_half)
        copy = nn.Parameter(values.to("cpu", torch.float32 if is_in_half else None, copy=True), False)
        copy.is_spare = True  # type: ignore[attr-defined]
        return copy


def _compile(block: nn.Module, dynamic: bool | None) -> None:
    """Block by block, since FSDP's collectives between them can't be traced."""
    eager, inner = block.forward, list(block.modules())[1:]
    compiled = torch.compile(eager, dynamic=dynamic)

    def forward(*values: Any, **named: Any) -> Any:
        # Like blocks share one graph, which would know nothing of a hook in one of them.
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in inner)
        return (compiled if torch.is_grad_enabled() and not has_hooks else eager)(*values, **named)

    block.forward = forward


@contextmanager
def _checked_update(optimizer: Optimizer, exact: bool) -> Iterator[None]:
    """Refuses an optimizer that can't update shards, or with `exact` one whose bits depend on their cut."""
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


@contextmanager
def mixing_explained() -> Iterator[None]:
    """Around a recipe's code, which may take a weight for a whole tensor."""
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        place = next(frame for frame in reversed(frames) if not Path(frame.filename).is_relative_to(_TORCH))
        raise InputError(
            f"--shard: line {place.lineno} of {place.filename} takes a weight's shards for the whole weight."
            " A block's matrices are whole only in its own forward pass, and the other parameters only in the"
            " objective and in evaluations. Elsewhere, use common.core.pieces."
        ) from None
