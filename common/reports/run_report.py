"""report.html: a run's result, the curves of its metrics.jsonl, its exhibits, and its command."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from common.reports.charts import Line, Points, draw_chart
from common.reports.page import Exhibit, Listing, drawing, element, legend, section, write_page

Summaries = Mapping[str, Mapping[str, Any]]
"""Each set's count and metrics, by the set's name."""

_MOST_CLASSES = 25

Curves = dict[str, Points]
"""Steps and values, by the curve's title."""

LOSS = "training loss"
_SMOOTHING_SHARE = 0.03
# Tableau's twenty colours, the strong ones first.
_PALETTE = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22"),
    *("#17becf", "#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5", "#c49c94", "#f7b6d2", "#c7c7c7"),
    *("#dbdb8d", "#9edae5"),
)
_TITLES = {
    "loss_mean": LOSS,
    "loss_max": "loss, largest since the last entry",
    "lr": "learning rate",
    "rows_per_second": "rows a second",
    "tokens_per_second": "tokens a second",
    "frames_per_second": "frames a second",
    "data_wait": "fraction of time waiting for data",
    "rank_wait": "fraction of time waiting for the slowest rank",
    "peak_gpu_gib": "peak GPU memory, GiB",
}


def write_report(
    path: Path,
    records: Iterable[Mapping[str, Any]],
    summaries: Summaries,
    exhibits: Sequence[Exhibit],
    settings: Mapping[str, Any],
    lead: Sequence[str] = (),
    command: str | None = None,
) -> None:
    """`records` are those of metrics.jsonl, and `lead` the sentences that state the result."""
    curves = read_curves(records)
    loss = curves.pop(LOSS, None)
    # A plot of one dot says less than its number.
    once = {title: curves.pop(title)[0] for title in list(curves) if len(curves[title]) == 1}
    validated = [
        (title, value, step) for title, (step, value) in once.items() if title.startswith("validation")
    ]
    given = [item for item in settings.items() if item[1] is not None]
    parts = [
        *(element("p", sentence) for sentence in lead),
        draw_loss([("", loss)]) if loss else "",
        section(scores_table(summaries)) if summaries else "",
        section(Listing("Validated once", ["", "value", "step"], validated))
        if validated and not summaries
        else "",
        *map(section, exhibits),
        element("h2", "By step") + draw_grid([("", curves)]) if curves else "",
        element("h2", "To repeat the run") + element("pre", command) if command else "",
        section(Listing("Settings", ["name", "value"], given)),
    ]
    write_page(path, path.absolute().parent.name, parts)


def scores_table(summaries: Summaries) -> Listing:
    metrics = list(dict.fromkeys(name for summary in summaries.values() for name in summary))
    rows = [[name, *(summary.get(metric, "") for metric in metrics)] for name, summary in summaries.items()]
    return Listing("Scores", ["set", *metrics], rows)


def class_tables(name: str, details: Mapping[str, Any]) -> Iterator[Listing]:
    """Tables of the scores that `by_class` has given for the set `name`."""
    if classes := details.get("classes"):
        worst = sorted(classes, key=lambda each: classes[each]["f1"])[:_MOST_CLASSES]
        part = (
            "" if len(worst) == len(classes) else f" ({len(worst)} of {len(classes)}; results.json has all)"
        )
        rows = [[each, *classes[each].values()] for each in worst]
        yield Listing(f"By class: {name}, the worst first{part}", ["class", *classes[worst[0]]], rows)
    if confused := details.get("confused"):
        rows = [list(pair.values()) for pair in confused]
        yield Listing(f"The most confused classes: {name}", ["class", "taken for", "times", "such as"], rows)


def read_curves(records: Iterable[Mapping[str, Any]]) -> Curves:
    """The curves in the entries of metrics.jsonl, with those of validation first."""
    curves: Curves = defaultdict(list)
    for record in records:
        for name, value in record.get("baseline", {}).items():
            if isinstance(value, int | float) and name != "count":
                curves[f"validation {name}"].append((0, value))
        # Older logs have only the logged step's loss.
        record = {"loss_mean": record.get("loss"), **record}
        values = {title: record.get(name) for name, title in _TITLES.items()}
        values |= {f"training {name}": value for name, value in record.get("metrics", {}).items()}
        values |= {f"validation {name}": value for name, value in record.get("eval", {}).items()}
        for title, value in values.items():
            if isinstance(value, int | float) and title != "validation count":
                curves[title].append((record["step"], value))
    return dict(sorted(curves.items(), key=lambda curve: not curve[0].startswith("validation")))


def smoothed(points: Points) -> Points:
    """A centred moving mean, which narrows at the start so as not to flatten the first fall."""
    steps, values = zip(*points, strict=True)
    places, sums = np.arange(len(values)), np.cumsum([0, *values])
    reach = np.minimum(places, max(1, round(_SMOOTHING_SHARE * len(values))))
    firsts, ends = places - reach, np.minimum(places + reach + 1, len(values))
    # After a huge value the running sum rounds, and could give a mean outside the values' range.
    means = ((sums[ends] - sums[firsts]) / (ends - firsts)).clip(min(values), max(values))
    return list(zip(steps, means.tolist(), strict=True))


def draw_loss(runs: Sequence[tuple[str, Points]]) -> str:
    """Each run's smoothed loss over its faint logged one, as HTML. Runs of one name share a colour."""
    colours = _colours(name for name, _ in runs)
    lines = [Line(points, colours[name], 0.25 / len(runs) ** 0.5) for name, points in runs]
    lines += [Line(smoothed(points), colours[name]) for name, points in runs]
    values = [value for _, points in runs for _, value in points]
    is_log = bool(values) and 0 < 10 * min(values) < max(values)
    title, named = f"{LOSS} by step, smoothed", {name: colour for name, colour in colours.items() if name}
    wide, narrow = (draw_chart(title, lines, *size, is_log) for size in ((930, 330), (350, 260)))
    return drawing("The loss by step", wide, narrow) + (legend(named) if named else "")


def draw_grid(runs: Sequence[tuple[str, Curves]]) -> str:
    """A small chart for each title, as HTML, in the colours of `draw_loss`. A row has as many as fit."""
    colours, charts = _colours(name for name, _ in runs), defaultdict(list)
    for name, curves in runs:
        for title, points in curves.items():
            charts[title].append(Line(points, colours[name]))
    return "".join(drawing(title, draw_chart(title, lines, 310, 220)) for title, lines in charts.items())


def _colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(_PALETTE)))
