"""The given weights that LoRA leaves frozen: held in half precision, and left out of checkpoints.

Every start builds the model from them anew, so a checkpoint needs only their digests, to notice other ones.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from common.core.pieces import Part
from common.core.state import read_all
from common.runtime.errors import InputError
from common.training.hardware import HALF_TYPES

_ATTRIBUTE = "_samestep_base"
_HASHING_THREADS = 4


@dataclass
class BaseWeights:
    """It travels with the model, and is empty without LoRA. Names are those of the `state_dict`."""

    names: set[str] = field(default_factory=set)
    """The parameters that are frozen, and still as they were given."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of every parameter at the start, since a fork may train what its parent has left out."""
    grown: Collection[str] = ()
    """The trained parameters that the recipe has added to, as with rows for a fork's new tokens."""
    in_half: Sequence[Any] = ()
    """The layers whose weight is held in half precision."""
    origin: str | None = None
    """The model's name on the Hugging Face hub."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return vars(model).get(_ATTRIBUTE) or cls()

    def attach(self, model: nn.Module) -> None:
        """Takes the digests, which needs a model that is not sharded yet."""
        parameters = list(model.parameters())
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            digests = dict(zip(parameters, threads.map(_digest, parameters), strict=True))
        self.digests = {name: digests[each] for name, each in model.named_parameters(remove_duplicate=False)}
        setattr(model, _ATTRIBUTE, self)

    def left_out(self, state: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's state, with digests in the place of these weights."""
        if not self.names:
            return state
        trained = {name: each for name, each in state["model"].items() if name not in self.names}
        return state | {"model": trained, "frozen": {name: self.digests[name] for name in sorted(self.names)}}

    def filled_in(self, model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
        """All of a checkpoint's weights, with the model's own for those left out. Call this on all ranks."""
        frozen, stored, own = state.get("frozen", {}), state["model"], model.state_dict(keep_vars=True)
        checked = (name for name in frozen if name not in self.grown)
        if changed := [name for name in checked if self.digests.get(name) != frozen[name]]:
            raise InputError(
                "the checkpoint holds only what LoRA has trained, and the model's frozen weights are not the"
                f" ones that it was trained on: {len(changed)} of {len(frozen)} differ or are missing, such"
                f" as {changed[0]}. Give the same model and LoRA flags, or start anew with --init-from."
            )
        # Older checkpoints hold all weights, and a fork may freeze what its parent has trained.
        for name in sorted(self.names & stored.keys()):
            if (value := stored[name]) is not own[name] and (
                isinstance(value, Part) or _digest(read_all(value)) != self.digests[name]
            ):
                self.names.remove(name)
        return {name: own[name] for name in frozen} | dict(stored)


def _digest(weight: Tensor) -> str:
    """Of the values, in whichever precision and layout they are held."""
    values = weight.detach().to("cpu", torch.promote_types(weight.dtype, torch.float32))
    digest = hashlib.sha256(str(list(weight.shape)).encode())
    digest.update(values.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def hold_in_half(model: nn.Module, layers: Sequence[Any], precision: str) -> Sequence[Any]:
    """Gives linear layers the half precision that their weights were published in, and returns them.

    Autocast would make such a copy in every pass, so no result changes. Weights that need fp32 keep it, since
    saved models would else be rounded.
    """
    if precision not in HALF_TYPES:
        return ()
    weights = {layer.weight for layer in layers}
    kinds = (HALF_TYPES[precision], *HALF_TYPES.values())
    exact = (kind for kind in kinds if all(each.to(kind).to(each.dtype).equal(each) for each in weights))
    half = next(exact, None)
    for parameter in model.parameters():
        if half and parameter in weights:
            parameter.data = parameter.data.to(half)
        elif parameter.dtype in kinds:  # The recipe has loaded the whole model so, to spare memory.
            parameter.data = parameter.data.float()
    for layer in layers if half else ():
        layer.forward = partial(_linear, layer)
    return layers if half else ()


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    """The layer's forward pass, which also works outside autocast, and while an export has moved it."""
    weight = layer.weight.to(inputs.device)
    if not torch.is_autocast_enabled(inputs.device.type):
        inputs, weight = inputs.float(), weight.float()
    return nn.functional.linear(inputs, weight if isinstance(layer, nn.Linear) else weight.T, layer.bias)
