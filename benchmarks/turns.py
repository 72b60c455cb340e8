"""Runs contenders in turn, so that a machine's moods strike all alike, and prints their rates and ratios."""

import gc
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Length(NamedTuple):
    warm_up: int
    steps: int
    rounds: int = 3


def compare(
    contenders: Mapping[str, Callable[[int], float]], rounds: int, unit: str, prints: bool = True
) -> dict[str, float]:
    """Each contender is given the round's number, and returns its rate. Returns the median rates."""
    table: list[list[float]] = [[] for _ in range(rounds)]
    for number, rates in enumerate(table):
        for name, measure in contenders.items():
            gc.collect()
            rates.append(measure(number))
            if prints:  # At once, so that a run which is cut short still has figures.
                print(f"  round {number + 1}, {name}: {rates[-1]:.0f}", file=sys.stderr, flush=True)
    for place, name in enumerate(contenders if prints else ()):
        ratios = [rates[place] / rates[0] for rates in table]
        print(
            f"{name:44}{statistics.median(rates[place] for rates in table):7.0f} {unit},"
            f" {statistics.median(ratios):.2f} times the first ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
    return dict(zip(contenders, map(statistics.median, zip(*table, strict=True)), strict=True))
