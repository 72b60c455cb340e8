"""Finds out which rank this process is. A wrong answer would hide most of the data, so doubt is an error."""

import os
import sys
import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# Slurm numbers its own steps, such as salloc's shell, down from 2**32.
_SLURMS_OWN_STEPS = 2**32 - 16
_ALONE = "no launcher"
_WAYS_OUT = "Initialise the process group first, pass the rank and the world size, or unset what is stale."


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    source: str = "the arguments"
    group: Any = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise ValueError(
                f"rank {self.rank}, from {self.source}, is not among {self.size} ranks, which count from 0"
            )

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.size}, from {self.source}"

    def confirm(self) -> None:
        """Call this at each pass. Under mp.spawn, nothing shows the ranks before their group does."""
        if self.source == _ALONE and (joined := _joined(None)) and joined.size > 1:
            raise ValueError(
                f"this loader was made for one process, which is now {joined}. Make it after joining."
            )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        if _has_group() and dist.get_world_size(self.group) == self.size:
            values = [value] * self.size
            dist.all_gather_object(values, value, group=self.group)
            return values
        if (horovod := _running_horovod()) and horovod.size() == self.size:
            return list(horovod.allgather_object(value))
        raise ValueError(f"gathering needs a process group of {self.size} ranks, or Horovod; see group=")


def find_place(
    rank: int | None = None,
    world_size: int | None = None,
    *,
    group: Any = None,
    local_rank: int | None = None,
) -> Place:
    """From the arguments, else torch.distributed, else Horovod, else the launcher's variables.

    `local_rank` only tells whether the run is distributed: -1 means that it is not.
    """
    if rank is not None and world_size is not None:
        return Place(rank, world_size, group=group)
    if local_rank == -1:
        by_torchrun = _read("RANK", "WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in os.environ else None
        if (joined := _joined(None) or by_torchrun) and joined.size > 1:
            warnings.warn(f"local_rank=-1 gives all the data to {joined}", stacklevel=3)
        found = Place(0, 1, "local_rank=-1")
    else:
        found = _joined(group) or from_variables(trusted=local_rank is not None) or Place(0, 1, _ALONE)
        if local_rank is not None and group is None and not 0 <= local_rank < found.size:
            raise ValueError(f"local_rank is {local_rank}, but this process is {found}. {_WAYS_OUT}")
    if rank not in (None, found.rank) or world_size not in (None, found.size):
        raise ValueError(f"give both the rank and the world size, or neither: this process is {found}")
    return found


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _running_horovod() -> Any:
    horovod = sys.modules.get("horovod.torch")
    return horovod if horovod and horovod.is_initialized() else None


def _joined(group: Any) -> Place | None:
    if group is not None and (not _has_group() or dist.get_rank(group) < 0):
        raise ValueError("this process is not a member of the group that was given")
    if _has_group():
        return Place(dist.get_rank(group), dist.get_world_size(group), "torch.distributed", group)
    if horovod := _running_horovod():
        return Place(horovod.rank(), horovod.size(), "Horovod")
    return None


def from_variables(trusted: bool = False) -> Place | None:
    """None if no launcher started this process. `trusted` takes RANK and WORLD_SIZE on their word."""
    plain = _read("RANK", "WORLD_SIZE")
    by_torchrun = plain if "TORCHELASTIC_RUN_ID" in os.environ else None
    launchers = [
        by_torchrun,
        _read("HOROVOD_RANK", "HOROVOD_SIZE"),
        _read("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ]
    # A scheduler may have started a launcher on each node, and mpirun may run inside a Slurm step.
    scheduler = _read("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") or slurm_task()
    if scheduler and scheduler.size == 1 and plain:
        scheduler = None
    started = [place for place in launchers if place] or ([scheduler] if scheduler else [])
    claims = [*started, plain] if plain else started
    for other in claims[1:]:
        if (other.rank, other.size) != (claims[0].rank, claims[0].size):
            raise ValueError(f"this process is both {claims[0]} and {other}. {_WAYS_OUT}")
    if started:
        return started[0]
    if plain and (plain.size == 1 or trusted):
        return plain
    if plain and "MASTER_ADDR" in os.environ:
        warnings.warn(f"loading only the share of {plain}. If those are stale, unset them.", stacklevel=4)
        return plain
    if os.environ.get("WORLD_SIZE", "") not in ("", "1"):
        raise ValueError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but no launcher started this process. {_WAYS_OUT}"
        )
    return None


def slurm_task() -> Place | None:
    """A batch script and an interactive shell have a task's variables too, but are the only process."""
    step = os.environ.get("SLURM_STEP_ID", "")
    in_step = (step.isdecimal() and int(step) < _SLURMS_OWN_STEPS) or os.environ.get(
        "SLURM_PROCID", "0"
    ) != "0"
    if not in_step or "SLURM_PTY_PORT" in os.environ:
        return None
    return _read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") or _read("SLURM_PROCID", "SLURM_NTASKS")


def _read(rank: str, size: str) -> Place | None:
    values = [os.environ.get(name, "") for name in (rank, size)]
    if not all(values) or values[0] == "-1":
        return None
    if not all(value.strip().isdecimal() for value in values):
        raise ValueError(f"{rank} and {size} must be whole numbers, not {values[0]!r} and {values[1]!r}")
    return Place(int(values[0]), int(values[1]), f"{rank} and {size}")
