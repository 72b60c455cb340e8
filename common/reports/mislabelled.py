"""Ranks the training rows that are likely mislabelled, by what models that never saw them have predicted."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

from common.files.results import table_line
from common.reports.page import Listing
from common.runtime.atomic import new_file, writing

Row = dict[str, Any]

_FIRST_COLUMNS = ("id", "loss", "confidence", "label", "prediction")
_ROWS_SHOWN, _CHARACTERS_SHOWN = 10, 120


def rank_mislabelled(runs: Sequence[Path], out: Path) -> Listing | None:
    """Writes the rows that the folds' `runs` got wrong for --exclude-rows, and returns the first of them.

    A row that several seeds have scored counts with its median loss. Without a wrong row that has an `id` and
    a `loss`, there is no file.
    """
    losses, confidences = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for row in _held_out(runs):
        losses[row["id"]].append(row["loss"])
        confidences[_answer(row)].append(row.get("confidence", 1))
    typical = (row for row in _held_out(runs) if row["loss"] == median_low(losses[row["id"]]))
    wrong = {row["id"]: row for row in typical if row["prediction"] != row["label"]}
    if not (ranked := sorted(wrong.values(), key=lambda row: (-row["loss"], row["id"]))):
        out.unlink(missing_ok=True)
        return None

    # Hard rows have a high loss too, and are worth training on. What sets a wrong label apart is that the
    # model is as sure as it usually is, as in confident learning (Northcutt et al., 2021).
    usual = {answer: fmean(values) for answer, values in confidences.items()}
    is_sure = [row.get("confidence", 0) >= usual[_answer(row)] for row in ranked]
    columns = list(_cells(ranked[0]))
    with new_file(out) as file, writing(out):
        file.write("# " + table_line(columns, "\t"))
        for row, sure in zip(ranked, is_sure, strict=True):
            file.write("# " * (not sure) + table_line(map(_cells(row).get, columns), "\t"))
    title = (
        f"Likely mislabelled: {out.name} ranks {len(ranked):,} mistakes in {len(losses):,} rows, and as"
        f" --exclude-rows it leaves out the {sum(is_sure):,} surest"
    )
    shown = [
        [_cut_short(cells.get(name)) for name in columns[1:]] for cells in map(_cells, ranked[:_ROWS_SHOWN])
    ]
    return Listing(title, columns[1:], shown)


def predictions_of(runs: Iterable[Path]) -> Iterator[Row]:
    """The scored rows of each run's first set, which is its validation set if it has one."""
    for path in filter(Path.exists, (run / "predictions.jsonl" for run in runs)):
        with path.open("rb") as file:
            yield from map(json.loads, file)


def _held_out(runs: Sequence[Path]) -> Iterator[Row]:
    for row in predictions_of(runs):
        # A loss that is not finite has been written as null.
        if row.keys() >= {"id", "label", "prediction"} and row.get("loss") is not None:
            yield row


def _answer(row: Row) -> str:
    """The predicted class, since a model is surer of some than of others. Lists and scores count as one."""
    return "" if isinstance(row["prediction"], list | float) else str(row["prediction"])


def _cells(row: Row) -> Row:
    cells = {name: row[name] for name in chain(_FIRST_COLUMNS, row) if name in row}
    cells = {name: cell for name, cell in cells.items() if name not in ("probability", "top5")}
    if words := row.get("words"):  # Of a sentence's tags, only those that differ are of interest.
        differing = [at for at in range(len(words)) if row["label"][at] != row["prediction"][at]]
        cells |= {
            key: " ".join(f"{words[at]}/{row[key][at]}" for at in differing) for key in _FIRST_COLUMNS[3:]
        }
        cells["words"] = " ".join(words)
    return {name: _on_one_line(cell) for name, cell in cells.items()}


def _on_one_line(cell: Any) -> Any:
    """--exclude-rows reads the file by lines, so no cell may span two."""
    if isinstance(cell, int | float):
        return round(cell, 4)
    return " ".join(("|".join(map(str, cell)) if isinstance(cell, list) else str(cell)).split())


def _cut_short(cell: Any) -> Any:
    return cell[:_CHARACTERS_SHOWN] + "…" if isinstance(cell, str) and cell[_CHARACTERS_SHOWN:] else cell
