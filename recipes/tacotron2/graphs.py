"""`--cuda-graphs`: the decoder's loop as CUDA graphs, since launching its small kernels is what takes time.

A graph has fixed shapes and addresses. So the loop runs in chunks of equal length, rows and letters are
padded to a few sizes, and the backward graph computes its chunk again from the state that it began with.
On a CPU, the same chunks run without being captured.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recipes.tacotron2.decoder import Fixed, State, attend_along

_STEPS, _ROWS, _LETTERS = 16, 8, 32
_FIXED, _STATE = len(Fixed._fields), len(State._fields)
_INPUTS = _FIXED + _STATE + 2
_CONSTANT = (Fixed._fields.index("padding"), _INPUTS - 1)

Tensors = Sequence[Tensor]


class GraphedLoop:
    """Takes the place of `attend_along`."""

    def __init__(self) -> None:
        self._graphs: dict[Any, tuple[Callable[..., Tensors], ...]] = {}
        self._pool: Any = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, fixed: Fixed, state: State, gates: Tensor, keeps: Tensor) -> State:
        (steps, rows), letters = gates.shape[:2], state.weights.shape[1]
        more_steps, more_rows, more_letters = -steps % _STEPS, -rows % _ROWS, -letters % _LETTERS
        fixed = fixed._replace(
            memory=_padded(fixed.memory, more_rows, more_letters),
            keys=_padded(fixed.keys, more_rows, more_letters),
            # A row with no letter at all would give NaN, also in the gradient.
            padding=_padded(functional.pad(fixed.padding, (0, more_letters), value=-torch.inf), more_rows),
        )
        state = State(
            *(_padded(part, more_rows) for part in state[:3]),
            *(_padded(part, more_rows, more_letters) for part in state[3:]),
        )
        chunks = []
        for some in zip(
            *(_padded(x, more_steps, more_rows).split(_STEPS) for x in (gates, keeps)), strict=True
        ):
            inputs = (*fixed, *state, *some)
            chunks.append(_Chunk.apply(*self._passes_for(inputs), *inputs))
            state = State(*(part[-1] for part in chunks[-1]))
        whole = [torch.cat(parts)[:steps, :rows] for parts in zip(*chunks, strict=True)]
        return State(*whole[:3], *(part[..., :letters] for part in whole[3:]))

    def _passes_for(self, inputs: Tensors) -> tuple[Callable[..., Tensors], ...]:
        device = inputs[0].device.type
        precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        forward, backward = partial(_forward, precision), partial(_backward, precision)
        if device != "cuda":
            return forward, backward
        if (key := (precision, *((tensor.shape, tensor.dtype) for tensor in inputs))) not in self._graphs:
            gc.collect()  # An old graph that is freed during a capture would spoil it.
            # Each replay's results are copied out at once, so all graphs can share their memory.
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            first = _Captured(forward, inputs, self._pool)
            self._graphs[key] = first, _Captured(backward, [*inputs, *first(*inputs)], self._pool)
        return self._graphs[key]


class _Chunk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.backward_pass = backward
        ctx.save_for_backward(*inputs)
        return tuple(forward(*inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = iter(ctx.backward_pass(*ctx.saved_tensors, *gradients))
        return None, None, *(None if place in _CONSTANT else next(found) for place in range(_INPUTS))


def _forward(precision: torch.dtype | None, *inputs: Tensor) -> Tensors:
    # A cast that autocast has cached would be missing from the graph.
    with torch.autocast(inputs[0].device.type, precision, enabled=bool(precision), cache_enabled=False):
        return attend_along(Fixed(*inputs[:_FIXED]), State(*inputs[_FIXED:-2]), *inputs[-2:])


def _backward(precision: torch.dtype | None, *tensors: Tensor) -> Tensors:
    """From a chunk's inputs and the gradients of its outputs, those of its inputs."""
    inputs = [x.detach().requires_grad_(place not in _CONSTANT) for place, x in enumerate(tensors[:_INPUTS])]
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        outputs = _forward(precision, *inputs)
        return torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], tensors[_INPUTS:])


class _Captured:
    """A function of tensors, replayed on copies of them."""

    @torch.no_grad()
    def __init__(self, function: Callable[..., Tensors], examples: Tensors, pool: Any) -> None:
        self._inputs, self._graph = [example.clone() for example in examples], torch.cuda.CUDAGraph()
        # Libraries set themselves up on first use, which can't be captured.
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):
                function(*self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            self._outputs = function(*self._inputs)

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Tensors:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._graph.replay()
        return [output.clone() for output in self._outputs]


def _padded(tensor: Tensor, *more: int) -> Tensor:
    """With zeros at the end of the first dimensions."""
    ends = [*more, *[0] * (tensor.ndim - len(more))]
    return functional.pad(tensor, [size for end in reversed(ends) for size in (0, end)])
