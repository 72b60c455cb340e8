"""Brings tensors from rank 0 to all ranks one at a time, so that no rank holds a second state.

Only rank 0 is sure to see the run folder. The others get a state's outline, with a `Stored` in the place of
each tensor, and then all ranks ask for the tensors in the same order.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from common.training.pieces import Part, is_sharded, local, own_part
from common.world import World


@dataclass(frozen=True)
class Stored:
    """A tensor that is yet to be read."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor] | None
    """On rank 0 only. It returns a tensor that nothing else uses."""
    world: World | None = None

    def fetch(self) -> Tensor:
        if self.world is None or self.world.size == 1:
            assert self.read
            return self.read()
        device = self.world.device
        values = (
            self.read().to(device) if self.read else torch.empty(self.shape, dtype=self.dtype, device=device)
        )
        if values.numel():
            self.world.broadcast(values.view(-1).view(torch.uint8))  # As bytes, any backend carries any type.
        return values


def from_main(world: World, get: Callable[[], Any]) -> Any:
    """Rank 0's state, of tensors and `Stored` in nested dicts, as an outline. Every rank calls this."""
    readers: list[Callable[[], Tensor] | None] = []

    def outline(value: Tensor | Stored) -> Any:
        if not value.shape:  # Such as a count of steps. There are many, and they cost nothing.
            return read_all(value)
        readers.append(value.read if isinstance(value, Stored) else lambda: _own_copy(value))
        return Stored(value.shape, value.dtype, None)

    def connect(value: Any) -> Any:
        return replace(value, read=next(in_turn, None), world=world) if isinstance(value, Stored) else value

    state = world.on_main(lambda: _mapped(outline, get()))
    in_turn = iter(readers)
    return _mapped(connect, state)


def read_all(state: Any) -> Any:
    """With tensors on the CPU for all that is `Stored`."""
    return _mapped(lambda value: value.fetch().cpu() if isinstance(value, Stored) else value, state)


def read_like(state: Any, weight: Tensor) -> Any:
    """The state that belongs to one weight. What has the weight's shape also gets its device and layout."""

    def read(value: Any) -> Any:
        if value.shape and value.shape == weight.shape:
            return _fill(torch.empty_like(weight, dtype=value.dtype), value)
        if value.shape and is_sharded(weight):  # State of another shape is whole on every rank.
            return _fill_replicated(weight.new_empty(value.shape, dtype=value.dtype), read_all(value))
        return read_all(value)

    with torch.no_grad():
        return _mapped(read, state)


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """As `load_state_dict`, but each weight goes straight into its parameter."""
    own, loaded = model.state_dict(keep_vars=True), {}
    for name, value in weights.items():
        target = own.get(name)
        fits = isinstance(target, nn.Parameter) and target.shape == value.shape
        loaded[name] = _fill(own[name], value) if fits else read_all(value)
    model.load_state_dict(loaded)


@torch.no_grad()
def _fill(target: Tensor, value: Tensor | Stored | Part) -> Tensor:
    if isinstance(value, Part):
        local(target).copy_(value.rows)
    else:
        local(target).copy_(own_part(value.fetch() if isinstance(value, Stored) else value, target))
    return target


def _fill_replicated(target: Tensor, values: Tensor) -> Tensor:
    local(target).copy_(values)
    return target


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _mapped(function: Callable[[Any], Any], state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _mapped(function, item) for key, item in state.items()}
    return function(state) if isinstance(state, Tensor | Stored | Part) else state
