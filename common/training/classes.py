"""A classifier's metrics, overall and class by class. They equal scikit-learn's, in flat memory."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile, gettempdir
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from common.files.labels import in_order
from common.runtime.atomic import writing
from common.world import World

K = TypeVar("K", bound=Hashable)

_CONFUSED_PAIRS = 15
_SCORES_AT_ONCE = 2**22


def class_metrics(rows: Iterable[Mapping[str, Any]], classes: Sequence[str]) -> dict[str, float]:
    """The metrics of rows with a `label` and a `prediction`, each a class or a list of classes.

    With one class a row: `accuracy`, `matthews`, and `f1`, which is the second class's if there are two, and
    else the mean over those that occur. With lists: `accuracy` (of the whole list), `f1` and `f1_macro`.
    """
    tally, count, correct, multi_label = _Tally(), 0, 0, False
    for row in rows:
        multi_label = isinstance(row["label"], list)
        count, correct = count + 1, correct + tally.add_row(row, count)
    right, given, wanted = tally.right, tally.given, tally.wanted

    def mean_f1(names: Iterable[str]) -> float:
        return fmean(tally.scores(name)["f1"] for name in names)

    if multi_label:
        micro = precision_and_recall(right.total(), given.total(), wanted.total())["f1"]
        return {"accuracy": correct / count, "f1": micro, "f1_macro": mean_f1(classes)}
    covariance = correct * count - sum(given[name] * wanted[name] for name in wanted)
    variances = math.prod(count**2 - sum(n**2 for n in counts.values()) for counts in (given, wanted))
    return {
        "accuracy": correct / count,
        "f1": mean_f1(classes[1:] if len(classes) == 2 else given | wanted),
        "matthews": covariance / math.sqrt(variances) if variances else 0.0,
    }


def by_class(
    truth: Mapping[K, str], found: Mapping[K, str], where: Callable[[K], object] = str
) -> dict[str, Any]:
    """For `Scores.details`: each class's precision, recall and F1, and the most confused pairs.

    Args:
        truth: The class of each thing that has one. A thing may be a row, or a span of words.
        found: The class of each thing that the model has given one.
        where: Describes a thing, as an example of a confusion.
    """
    tally = _Tally()
    for thing in {**truth, **found}:
        tally.add(truth.get(thing), found.get(thing), thing)
    return tally.details(where)


def rows_by_class(rows: Sequence[Mapping[str, Any]], where: str | None = None) -> dict[str, Any]:
    """`by_class` for rows with a `label` and a `prediction`, each a class or a list of classes.

    `where` is the key that names a row. Without it, a row is named by its number from 0.
    """
    tally = _Tally()
    for number, row in enumerate(rows):
        tally.add_row(row, number)
    return tally.details(lambda number: f"{where} {rows[number][where]}" if where else f"row {number}")


class _Tally:
    """For each class, how often it was wanted, given, and rightly given; and which were confused."""

    def __init__(self) -> None:
        self.wanted, self.given, self.right = Counter[str](), Counter[str](), Counter[str]()
        self._confused, self._examples = Counter[tuple[str, str]](), dict[tuple[str, str], Any]()

    def add(self, label: str | None, prediction: str | None, thing: object) -> bool:
        """Returns whether the prediction is right."""
        if label is not None:
            self.wanted[label] += 1
            self.right[label] += label == prediction
        if prediction is not None:
            self.given[prediction] += 1
        if label is not None and prediction is not None and label != prediction:
            self._confused[label, prediction] += 1
            self._examples.setdefault((label, prediction), thing)
        return label == prediction

    def add_row(self, row: Mapping[str, Any], number: int) -> bool:
        if not isinstance(row["label"], list):
            return self.add(str(row["label"]), str(row["prediction"]), number)
        # Each of several labels is a question of its own, so none is taken for another.
        wanted, given = set(row["label"]), set(row["prediction"])
        for name in wanted | given:
            self.add(name if name in wanted else None, name if name in given else None, number)
        return wanted == given

    def scores(self, name: str) -> dict[str, float]:
        return precision_and_recall(self.right[name], self.given[name], self.wanted[name])

    def details(self, where: Callable[[Any], object]) -> dict[str, Any]:
        names = in_order(self.wanted | self.given)
        return {
            "classes": {name: {**self.scores(name), "count": self.wanted[name]} for name in names},
            "confused": [
                {"label": pair[0], "prediction": pair[1], "count": n, "example": where(self._examples[pair])}
                for pair, n in self._confused.most_common(_CONFUSED_PAIRS)
            ],
        }


def confidence_of(logits: ArrayLike, multi_label: bool = False) -> float:
    """The probability of a row's predicted class, or with several labels that of its least sure decision."""
    values = np.asarray(logits, float)
    odds_against = np.exp(-np.abs(values).min()) if multi_label else np.exp(values - values.max()).sum() - 1
    return round(float(1 / (1 + odds_against)), 4)


def precision_and_recall(right: int, given: int, wanted: int) -> dict[str, float]:
    """Precision, recall and F1 from three counts. 0 / 0 is 0, as in scikit-learn and seqeval."""
    return {
        "precision": right / max(1, given),
        "recall": right / max(1, wanted),
        "f1": 2 * right / max(1, given + wanted),
    }


class AveragePrecision:
    """Mean average precision over the classes, as scikit-learn gives it, without all scores in memory.

    A class's figure needs only the number of rows that score at least as high as each of its positives. So
    each rank keeps its scores in a temporary file, and counts them once all ranks' positives are known.
    """

    def __init__(self, world: World) -> None:
        self._world, self._file, self._width = world, TemporaryFile(), 1  # noqa: SIM115
        self._positives: dict[int, list[float]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, scores: ArrayLike, labels: ArrayLike) -> None:
        """Takes a batch of this rank's rows: for each class a score, and whether the row has that class."""
        values, is_positive = np.asarray(scores, np.float32), np.asarray(labels, bool)
        self._width = values.shape[1]
        with writing(Path(gettempdir())):
            self._file.write(values.tobytes())
        for row, number in np.argwhere(is_positive).tolist():
            self._positives.setdefault(number, []).append(float(values[row, number]))

    def mean(self) -> float:
        """Over the classes that some row has, or NaN without any. Every rank calls this."""
        by_rank = self._world.gather(self._positives)
        positives = {
            number: np.sort(np.array([value for own in by_rank for value in own.get(number, ())], np.float32))
            for number in sorted(set[int]().union(*by_rank))
        }
        mine = {number: np.zeros(len(values), np.int64) for number, values in positives.items()}
        self._file.seek(0)
        while data := self._file.read(4 * self._width * max(1, _SCORES_AT_ONCE // self._width)):
            block = np.frombuffer(data, np.float32).reshape(-1, self._width)
            for number, values in positives.items():
                mine[number] += _at_least(np.sort(block[:, number]), values)
        counts = self._world.gather(mine)
        precisions = [
            (_at_least(values, values) / sum(own[number] for own in counts)).mean()
            for number, values in positives.items()
        ]
        return fmean(precisions or [math.nan])


def _at_least(ordered: NDArray[np.float32], thresholds: NDArray[np.float32]) -> NDArray[np.intp]:
    return len(ordered) - ordered.searchsorted(thresholds)
