"""Lets each rank call a sharded model as often as it likes, as evaluation and `generate` do.

Gathering a block takes every rank. So a rank that needs one first tells the others, and a rank that has run
out of work goes on serving them before it enters any other collective. Blocks stay gathered where all of
them fit, and then only the first batch waits for other ranks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from common.runtime.errors import InputError
from common.training.sharding.units import Units
from common.world import World

# The host's free memory says too little, since the ranks share it and a container may not have it.
_ROOM_ON_A_CPU = 256 * 2**20


class Evaluator:
    def __init__(self, units: Units, world: World) -> None:
        self._units, self._world = units, world
        self._bytes = sum(each.numel() * each.itemsize for unit in units.blocks for each in unit.parameters)
        self._is_open = self._is_paused = self._keeps_blocks = False
        self._last_served = -1
        for number, block in enumerate(units.blocks):
            block.module.register_forward_pre_hook(partial(self._before_block, number), prepend=True)
        self._empty_pass()  # FSDP takes the first module that runs for the root.
        self._release()

    @contextmanager
    def open(self) -> Iterator[None]:
        """Inside, the model can be called. Every rank enters this."""
        device = self._world.device
        room = _free_bytes(device) // 2 if device.type == "cuda" else _ROOM_ON_A_CPU
        self._set_keeping(all(self._world.gather(self._bytes <= room)))
        try:
            self._begin()
            yield
            self._serve()
            self._empty_pass()  # Or FSDP would prefetch the last block that it ran in the next backward pass.
        finally:
            self._release()
            self._set_keeping(False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, the parameters are shards again, to be read or changed. Every rank enters this."""
        if not self._is_open:
            yield
            return
        self._serve()
        self._release()
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
        self._begin()

    def _begin(self) -> None:
        self._units.root.module.unshard()
        self._is_open, self._world.pulse.before_meeting = True, self._serve

    def _release(self) -> None:
        self._is_open, self._world.pulse.before_meeting = False, None
        for unit in self._units.all:
            unit.module.reshard()

    def _set_keeping(self, keeps: bool) -> None:
        self._keeps_blocks = keeps
        for block in self._units.blocks:
            block.module.set_reshard_after_forward(not keeps, recurse=False)

    @torch.no_grad()
    def _empty_pass(self) -> None:
        self._units.root.module(lambda: None)

    def _before_block(self, number: int, *_: Any) -> None:
        if self._is_paused:
            raise InputError(
                "under --shard, `export` may save the model, but not call it. Load what it has saved."
            )
        if self._is_open and not self._units.blocks[number].is_gathered:
            self._serve(number)

    def _serve(self, wish: int | None = None) -> None:
        """Gathers the blocks that ranks wish for, until this rank has its own, or no rank has a wish."""
        while wishes := sorted(set(self._wishes(wish)) - {None}):
            # In the model's order, so that ranks which are at different blocks fall into step.
            chosen = self._last_served = next(
                (each for each in wishes if each > self._last_served), wishes[0]
            )
            block = self._units.blocks[chosen].module
            block.reshard()  # A rank that has it already must still take part.
            block.unshard()
            if chosen == wish:
                return
            if not self._keeps_blocks:
                block.reshard()

    def _wishes(self, own: int | None) -> list[Any]:
        with self._world.pulse.counted():
            return self._units.group.team.gather(own)


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
