"""report.html: a run's result, curves and exhibits, and the command that repeats it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from common.reports.curves import LOSS, draw_grid, draw_loss, read_curves
from common.reports.exhibits import Exhibit, Listing
from common.reports.page import drawing, element, section, write_page

Summaries = Mapping[str, Mapping[str, Any]]
"""Each set's count and metrics, by the set's name."""

_MOST_CLASSES = 25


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
        drawing("The loss by step", draw_loss([("", loss)])) if loss else "",
        section(scores_table(summaries)) if summaries else "",
        section(Listing("Validated once", ["", "value", "step"], validated))
        if validated and not summaries
        else "",
        element("h2", "By step") + drawing("Curves by step", draw_grid([("", curves)])) if curves else "",
        *map(section, exhibits),
        element("h2", "To repeat the run") + element("pre", command) if command else "",
        section(Listing("Settings", ["name", "value"], given)),
    ]
    write_page(path, path.absolute().parent.name, parts)


def scores_table(summaries: Summaries) -> Listing:
    metrics = list(dict.fromkeys(name for summary in summaries.values() for name in summary))
    rows = [[name, *(summary.get(metric, "") for metric in metrics)] for name, summary in summaries.items()]
    return Listing("Scores", ["set", *metrics], rows)


def class_tables(name: str, details: Mapping[str, Any]) -> Iterator[Listing]:
    """Of what `by_class` has given for the set `name`."""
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
