"""report.html: a run's scores, curves and exhibits, in one file that needs no network."""

import io
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from common.files.atomic import write_text
from common.training.exhibits import Exhibit, Listing, Picture, Sound

_MOST_POINTS = 1000
_CURVES = {
    "loss_mean": "loss, mean since the last entry",
    "loss_max": "loss, largest since the last entry",
    "lr": "learning rate",
    "rows_per_second": "rows a second",
    "tokens_per_second": "tokens a second",
    "frames_per_second": "frames a second",
    "data_wait": "fraction of time waiting for data",
    "rank_wait": "fraction of time waiting for the slowest rank",
    "peak_gpu_gib": "peak GPU memory, GiB",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; }
h2 { font-size: 1.1em; margin-top: 2em; overflow-wrap: anywhere; }
img { max-width: 100%; }
table { border-collapse: collapse; }
th, td { text-align: left; vertical-align: top; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #ddd; }
"""


def write_report(
    path: Path,
    records: Iterable[Mapping[str, Any]],
    summaries: Mapping[str, Mapping[str, float]],
    exhibits: Sequence[Exhibit],
    settings: Mapping[str, Any],
) -> None:
    """`records` are those of metrics.jsonl, and `summaries` the scores of each set."""
    metrics = list(dict.fromkeys(name for summary in summaries.values() for name in summary))
    rows = [[name, *(summary.get(metric, "") for metric in metrics)] for name, summary in summaries.items()]
    given = [item for item in settings.items() if item[1] is not None]
    title = escape(path.absolute().parent.name)
    parts = [
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f"<style>{_STYLE}</style><h1>{title}</h1>",
        _section(Listing("Scores", ["set", *metrics], rows)) if rows else "",
        "<h2>By step</h2>" + _embedded("img", "image/svg+xml", _curves(records), "Curves by step"),
        *map(_section, exhibits),
        _section(Listing("Settings", ["name", "value"], given)),
    ]
    # A file name may hold bytes that are not UTF-8.
    write_text(path, "\n".join(parts).encode(errors="replace").decode() + "\n</html>\n")


def _section(exhibit: Exhibit) -> str:
    match exhibit:
        case Picture():
            body = _embedded("img", "image/png", exhibit.png, exhibit.title)
        case Sound():
            body = _embedded("audio controls", "audio/wav", exhibit.wav, exhibit.title) + "</audio>"
        case Listing():
            rows = [_row("th", exhibit.columns), *(_row("td", row) for row in exhibit.rows)]
            body = "<table>" + "\n".join(rows) + "</table>"
    return f"<h2>{escape(exhibit.title)}</h2>{body}"


def _embedded(tag: str, kind: str, data: bytes, title: str) -> str:
    return f'<{tag} title="{escape(title)}" src="data:{kind};base64,{b64encode(data).decode()}">'


def _row(tag: str, cells: Iterable[Any]) -> str:
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"


def _curves(records: Iterable[Mapping[str, Any]]) -> bytes:
    from matplotlib import rc_context  # Slow to import, and needed only now.
    from matplotlib.figure import Figure

    curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for record in records:
        # Release 0.1 logged only the one step's loss.
        record = {"loss_mean": record.get("loss"), **record}
        values = {title: record.get(name) for name, title in _CURVES.items()}
        values |= {f"training {name}": value for name, value in record.get("metrics", {}).items()}
        values |= {f"validation {name}": value for name, value in record.get("eval", {}).items()}
        for title, value in values.items():
            if value is not None and title != "validation count":
                curves[title].append((record["step"], value))
    rows = max(1, -(-len(curves) // 3))
    figure, file = Figure(figsize=(11, 2.6 * rows)), io.BytesIO()
    figure.subplots_adjust(0.06, 0.12 / rows, 0.99, 1 - 0.12 / rows, 0.28, 0.4)
    for place, (title, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, 3, place)
        # The highest of each few, so that thinning hides no spike.
        few = len(points) // _MOST_POINTS + 1
        shown = [max(points[at : at + few], key=lambda point: point[1]) for at in range(0, len(points), few)]
        axes.plot(*zip(*shown, strict=True), marker="." if len(shown) < 30 else "")
        axes.set_title(title, y=1, parse_math=False)
        axes.locator_params(nbins=4)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    return file.getvalue()
