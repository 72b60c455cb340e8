"""A chart shows each value where its axis says, whatever the values and the names are."""

import math
import re
from base64 import b64decode
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.reports.charts import Line, draw_chart
from common.reports.run_report import draw_grid, draw_loss


def drawings(html):
    return list(map(b64decode, re.findall(r'svg\+xml;base64,([^"]+)', html)))


def heights(svg):
    """Of the points of the last line."""
    *_, line = ElementTree.fromstring(svg).iterfind(".//{*}polyline")
    return [float(point.split(",")[1]) for point in line.get("points").split()]


def marks(svg):
    """The height of each value on the vertical axis."""
    texts = ElementTree.fromstring(svg).iterfind(".//{*}text[@text-anchor='end']")
    return {float(text.text): float(text.get("y")) - 4 for text in texts}


@pytest.mark.parametrize(("values", "is_log"), [([0.0, 0.5, 1.0], False), ([20.0, 1.0, 0.5], True)])
def test_a_value_lies_at_its_mark(values, is_log):
    svg = draw_chart("loss", [Line(list(enumerate(values)), "red")], 900, 300, is_log)
    assert heights(svg) == pytest.approx([marks(svg)[value] for value in values], abs=0.11)
    assert marks(svg)[1.0] < marks(svg)[0.5]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1), st.text())
def test_any_curve_under_any_name_stays_inside_its_chart(values, name):
    points = list(enumerate(values, 1))
    html = draw_loss([(name, points)]) + draw_grid([("", {name: points})])
    for svg, height in zip(drawings(html), (260, 330, 220), strict=True):
        assert all(math.isfinite(y) and 0 < y < height for y in heights(svg)) and marks(svg)


def test_thinning_a_long_curve_hides_no_spike():
    (svg,) = drawings(draw_grid([("", {"loss": [(step, float(step == 5001)) for step in range(10_000)]})]))
    assert len(heights(svg)) <= 1000 and min(heights(svg)) == pytest.approx(marks(svg)[1.0], abs=0.11)
