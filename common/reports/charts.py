"""Line charts as SVG.

Every run draws these at its end and at a stop, where matplotlib would take longer than a small run's steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import NamedTuple

Points = list[tuple[int, float]]
"""Steps and values."""

_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 14, 28, 30
_MOST_POINTS, _MOST_DOTS = 1000, 30


class Line(NamedTuple):
    points: Points
    colour: str
    opacity: float = 1.0


def draw_chart(title: str, lines: Sequence[Line], width: int, height: int, is_log: bool = False) -> bytes:
    drawn = "".join(_chart(title, lines, width, height, is_log))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">{drawn}</svg>'
    ).encode()


def _chart(title: str, lines: Sequence[Line], width: int, height: int, is_log: bool) -> Iterator[str]:
    if not (points := [point for line in lines for point in line.points]):
        return
    steps, values = zip(*points, strict=True)
    left, right, top, bottom = _LEFT, width - _RIGHT, _TOP, height - _BOTTOM
    x, step_ticks = _axis(min(steps), max(steps), left, right)
    y, value_ticks = _axis(min(values), max(values), bottom, top, is_log)
    yield _text(title, width / 2, top - 10, "middle")
    for tick in value_ticks:
        yield f'<path d="M{left} {y(tick):.1f}H{right}" stroke="#e4e4e4"/>'
        yield _text(f"{tick:g}", left - 6, y(tick) + 4, "end")
    for tick in (tick for tick in step_ticks if tick == round(tick)):
        yield f'<path d="M{x(tick):.1f} {bottom}v4" stroke="#888"/>'
        yield _text(f"{tick:.0f}", x(tick), bottom + 17, "middle")
    yield f'<path d="M{left} {top}V{bottom}H{right}" stroke="#888" fill="none"/>'
    for line, colour, opacity in lines:
        # The highest of each few, so that thinning hides no spike.
        few = len(line) // _MOST_POINTS + 1
        shown = [max(line[at : at + few], key=lambda point: point[1]) for at in range(0, len(line), few)]
        path = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in shown)
        style = f'stroke="{colour}" stroke-width="1.5" opacity="{opacity:.2f}" fill="none"'
        yield f'<polyline points="{path}" {style}/>'
        for step, value in shown if opacity == 1 and len(shown) < _MOST_DOTS else ():
            yield f'<circle cx="{x(step):.1f}" cy="{y(value):.1f}" r="2.5" fill="{colour}"/>'


def _axis(
    least: float, most: float, start: float, end: float, is_log: bool = False
) -> tuple[Callable[[float], float], list[float]]:
    """A function from a value to its pixel between `start` and `end`, and some round values to mark."""
    scale = math.log10 if is_log else float
    low, high = scale(least), scale(most)
    # A curve that is constant, or nearly, lies in the middle.
    margin = 0.04 * (high - low) if high - low > 1e-5 * abs(high) else 0.05 * abs(high) or 1
    low, high = low - margin, high + margin
    if is_log:
        powers = range(math.floor(low), math.ceil(high), math.ceil((high - low) / 8))
        ticks = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if high - low < 3 else (1,))]
    else:
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        gap = next(digit * unit for digit in (1, 2, 5, 10, 20) if 5 * digit * unit >= high - low)
        ticks = [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
    return (
        lambda value: start + (end - start) * (scale(value) - low) / (high - low),
        [tick for tick in ticks if low <= scale(tick) <= high],
    )


def _text(text: str, x: float, y: float, anchor: str) -> str:
    # XML allows no control characters, and a folder's name may hold any.
    shown = "".join(letter if letter.isprintable() else "\ufffd" for letter in text)
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(shown)}</text>'
