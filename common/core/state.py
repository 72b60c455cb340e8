"""Turns the state of models, optimizers and other objects into what a checkpoint holds, and back.

Only rank 0 is sure to see the run folder. The others get a state's outline, with a `Stored` in the place of
each tensor. All ranks then ask for the tensors in the same order, so that no rank holds a second state.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..runtime.errors import InputError
from ..world import World
from .pieces import Part, is_sharded, local, own_part, whole

_SEQUENCES = {"$list": list, "$tuple": tuple}


class Stateful(Protocol):
    """Such as a module. Its state is made of tensors, numbers and text, in dicts, lists and tuples."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def copy_to_cpu(value: Any) -> Any:
    """A contiguous copy of a state, which training no longer changes."""
    if is_sharded(value) and value.placements[0].is_shard(0) and value.device_mesh.size() > 1:
        return Part(copy_to_cpu(local(value)), value.shape)
    if isinstance(value, Tensor):
        return whole(value).detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if isinstance(value, Mapping):
        return {key: copy_to_cpu(item) for key, item in value.items()}
    return copy.deepcopy(value)


def to_storable(value: Any, owner: str) -> Any:
    """JSON alone would turn keys into text and tuples into lists, and a resumed run would differ."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") and "/" not in key for key in value):
            return {key: to_storable(item, owner) for key, item in value.items()}
        return {"$items": to_storable(list(value.items()), owner)}
    for mark, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            items: Any = value
            return {mark: {str(place): to_storable(item, owner) for place, item in enumerate(items)}}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    raise InputError(
        f"the state of {owner} holds a {type(value).__name__}, but a checkpoint has no pickles: only tensors,"
        " numbers and text, in dicts, lists and tuples"
    )


def from_storable(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if "$items" in value:
        return dict(from_storable(value["$items"]))
    for mark, kind in _SEQUENCES.items():
        if mark in value:
            return kind(map(from_storable, value[mark].values()))
    return {key: from_storable(item) for key, item in value.items()}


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
    """Rank 0's state, of tensors and `Stored` in nested dicts, as an outline. Call this on all ranks."""
    readers: list[Callable[[], Tensor] | None] = []

    def outline(value: Tensor | Stored) -> Any:
        if not value.shape:  # Such as a count of steps. There are many, and they cost nothing.
            return read_all(value)
        readers.append(value.read if isinstance(value, Stored) else lambda: copy_to_cpu(value))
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
            local(replicated := weight.new_empty(value.shape, dtype=value.dtype)).copy_(read_all(value))
            return replicated
        return read_all(value)

    with torch.no_grad():
        return _mapped(read, state)


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """As `load_state_dict`, but each weight goes straight into its parameter."""
    own, loaded = model.state_dict(keep_vars=True), {}
    for name, value in weights.items():
        target = own.get(name)
        fits = isinstance(target, nn.Parameter) and target.shape == value.shape
        loaded[name] = value if value is target else _fill(own[name], value) if fits else read_all(value)
    model.load_state_dict(loaded)


@torch.no_grad()
def _fill(target: Tensor, value: Tensor | Stored | Part) -> Tensor:
    if isinstance(value, Part):
        local(target).copy_(value.rows)
    else:
        local(target).copy_(own_part(value.fetch() if isinstance(value, Stored) else value, target))
    return target


def _mapped(function: Callable[[Any], Any], state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _mapped(function, item) for key, item in state.items()}
    return function(state) if isinstance(state, Tensor | Stored | Part) else state


class OptimizerState:
    """Saves and loads any torch optimizer's state, by the names of the model's parameters."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        self.optimizer, self._kind = optimizer, type(optimizer).__name__
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._names = [names.get(parameter, f"#{place}") for place, parameter in enumerate(self._parameters)]
        self._first_groups = [dict(group) for group in optimizer.param_groups]

    def check(self) -> None:
        """Refuses an optimizer under which the promises would not hold."""
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        if closure and closure.default is inspect.Parameter.empty:
            raise InputError(
                f"{self._kind} computes the loss several times in a step, which is not supported"
            )
        if any(name.startswith("#") for name in self._names):
            raise InputError(
                f"{self._kind} has a parameter that is not the model's, so it would be neither summed over"
                " the ranks nor saved. Make it an attribute of the model."
            )

    def state_dict(self) -> dict[str, Any]:
        if sum(len(group["params"]) for group in self.optimizer.param_groups) != len(self._names):
            raise InputError(
                f"{self._kind} has gained parameters. Give it all at the start, frozen ones too."
            )
        kind, state = self._kind, self.optimizer.state_dict()["state"]
        # What a group was made with is a setting, which a fork may change. What has changed since is state.
        groups = [
            {name: value for name, value in group.items() if _may_have_changed(name, value, first)}
            for group, first in zip(self.optimizer.param_groups, self._first_groups, strict=False)
        ]
        return {
            "optimizer": {str(index): to_storable(values, kind) for index, values in state.items()},
            "optimizer_groups": to_storable(groups, kind),
            "optimizer_layout": {"kind": kind, "parameters": self._names},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        layout = state["optimizer_layout"] or {"kind": self._kind, "parameters": self._names}
        if layout["kind"] != self._kind:
            raise InputError(
                f"the checkpoint's optimizer is {layout['kind']} and not {self._kind}, so the run can't go"
                " on. In a recipe, --fork goes on from it with a fresh one."
            )
        # By name, since a fork may freeze parameters, or group them otherwise.
        places = {name: place for place, name in enumerate(self._names)}
        moments: dict[Any, Any] = {}
        for index, values in state["optimizer"].items():
            place = places.get(layout["parameters"][int(index)]) if index.isdecimal() else index
            if isinstance(place, int):
                # Fused kernels need a moment laid out like its weight, and checkpoints hold contiguous ones.
                moments[place] = from_storable(read_like(values, self._parameters[place]))
            elif place is not None:
                moments[place] = from_storable(read_all(values))
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        stored_groups = from_storable(read_all(state["optimizer_groups"]))
        for group, stored in zip(self.optimizer.param_groups, stored_groups, strict=False):
            device = group["params"][0].device if group["params"] else None
            group.update({name: v.to(device) if isinstance(v, Tensor) else v for name, v in stored.items()})


def _may_have_changed(name: str, value: Any, first: Mapping[str, Any]) -> bool:
    # What can change in place may have changed unseen.
    is_mutable = isinstance(value, Tensor | list | dict)
    return name != "params" and (is_mutable or name not in first or bool(value != first[name]))
