"""Progressive resizing: what `--phases` means."""

import re
from dataclasses import dataclass
from typing import Protocol

from common.runtime.errors import InputError, suggest

_KEYS = ("from", "size", "batch", "min-scale")


@dataclass(frozen=True)
class Crop:
    """How a phase cuts its training images."""

    size: int
    min_scale: float


class Phased(Protocol):
    """The settings that phases are made from."""

    @property
    def phases(self) -> tuple[str, ...]: ...
    @property
    def epochs(self) -> int | None: ...
    @property
    def max_steps(self) -> int | None: ...
    @property
    def global_batch(self) -> int | None: ...
    @property
    def image_size(self) -> int: ...
    @property
    def min_scale(self) -> float: ...


def parse_phases(config: Phased) -> dict[int, tuple[int, Crop]]:
    """Each phase's batch and crop, by its first epoch, or with --max-steps by the steps before it."""
    length, latest = config.epochs or config.max_steps or 1, -1.0
    phases = {0: (config.global_batch or 1, Crop(config.image_size, config.min_scale))}
    for text in config.phases:
        given = _values(text, {"batch": config.global_batch or 1, "size": config.image_size})
        start, batch = given.get("from", 0), round(given.get("batch", config.global_batch or 1))
        crop = Crop(round(given.get("size", config.image_size)), given.get("min-scale", config.min_scale))
        if not latest < start < 1:
            raise InputError(
                f"--phases {text}: from is a fraction of the run, below 1 and later than the last"
            )
        if not (batch >= 1 and 8 <= crop.size <= 4096 and 0 < crop.min_scale <= 1):
            raise InputError(f"--phases {text}: size is 8 to 4096, batch 1 or more, and min-scale up to 1")
        # In a very short run, the later of two phases that round alike wins, and the last one always comes.
        phases[min(round(start * length), length - 1)], latest = (batch, crop), start
    return phases


def _values(text: str, bases: dict[str, int]) -> dict[str, float]:
    """`bases` are what a value such as 2x is a multiple of."""
    values: dict[str, float] = {}
    for part in text.split(","):
        name, _, value = part.strip().replace("_", "-").partition("=")
        if name not in _KEYS:
            raise InputError(f"--phases {text}: a phase has no {name!r}. {suggest(name, _KEYS)}")
        number = re.fullmatch(r"(\d{0,9}\.?\d+)(x?)", value[:20])
        if not number or name in values or (number[2] and name not in bases):
            raise InputError(f"--phases {text}: {name} takes one number")
        values[name] = float(number[1]) * (bases[name] if number[2] else 1)
    return values
