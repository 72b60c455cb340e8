"""The optimizer step of a model whose weights, gradients and optimizer state are sharded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from common.data import Share
from common.runtime.errors import InputError
from common.settings import Settings
from common.training import lora, pieces
from common.training.fingerprints import bit_sums
from common.training.sharding.collectives import Collectives, give_zeros_to_unused
from common.training.sharding.evaluating import Evaluator
from common.training.sharding.units import Unit, Units
from common.training.sharding.updates import checked_update
from common.training.step import Stepper
from common.training.task import Objective, Stateful, WholeStepObjective
from common.world import World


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
        if isinstance(self.objective, WholeStepObjective):
            raise InputError("--shard refuses a whole-step loss, whose ranks take unlike numbers of passes")
        self._collectives = Collectives(units, world, settings.exact)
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

    def _through_root(self, *arguments: Any) -> Tensor:
        self._gathered.clear()
        # Within the pass, FSDP would keep this gather's buffer until the first block's has arrived.
        self._units.root.module.unshard()
        sums = self._units.root.module(partial(self.loss.module, *arguments))
        give_zeros_to_unused(self._gathered, sums)
        return sums

    def _take_passes(self, share: Share, stats_before: Tensor) -> dict[int, Tensor]:
        """A pass needs all ranks' shards, so a rank without a micro-batch computes one that is left out."""
        world, spare, reports = self.world, share, {}
        if share.count < world.size:
            borrowed = world.from_main(share.micro_batches)
            spare = share if share.micro_batches else replace(share, micro_batches=borrowed)
        for first in self._collectives.rounds(share.count):
            if (index := first + world.rank) in share.micro_batches:
                reports[index] = self._pass(share, stats_before, index, self._through_root)
            else:
                self._pass(spare, stats_before, min(spare.micro_batches), self._through_root)
        return reports

    def _to_inspect(self, share: Share) -> Share:
        """Every rank computes every micro-batch."""
        everyones = self.world.gather(share.micro_batches)
        return replace(share, micro_batches={i: part for theirs in everyones for i, part in theirs.items()})

    def _pass_alone(self, share: Share, stats_before: Tensor, index: int) -> Tensor:
        (report,) = (
            self._pass(share, stats_before, index, self._through_root) for _ in self._collectives.rounds(1)
        )
        return report

    def _measure(self, gradients: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        own = [pieces.local(gradient) for gradient in gradients]
        with self.world.pulse.meeting():
            if not self.settings.exact:
                squares = nn.utils.get_total_norm(own).square()
                return pieces.summed_over_shards(squares, gradients[0]).sqrt(), None
            bits = pieces.summed_over_shards(bit_sums(own).long(), gradients[0]).int()
            return pieces.norms(gradients).norm(), bits

    def _update(self, lr: float) -> None:
        with checked_update(self.optimizer, self.settings.exact):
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
                with lora.merged(self.model, in_place=True):
                    yield
            finally:
                for module, name, shards in places:
                    module._parameters[name] = shards

    def _copy_on_main(self, shards: nn.Parameter) -> nn.Parameter | None:
        with self.world.pulse.meeting():
            values = pieces.whole(shards)
        return nn.Parameter(values.to("cpu", copy=True), False) if self.world.is_main else None


def _compile(block: nn.Module, dynamic: bool | None) -> None:
    """Block by block, since FSDP's collectives between them can't be traced."""
    eager, inner = block.forward, list(block.modules())[1:]
    compiled = torch.compile(eager, dynamic=dynamic)

    def forward(*values: Any, **named: Any) -> Any:
        # Like blocks share one graph, which would know nothing of a hook in one of them.
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in inner)
        return (compiled if torch.is_grad_enabled() and not has_hooks else eager)(*values, **named)

    block.forward = forward
