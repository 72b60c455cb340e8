"""What a classifier gets right and wrong, class by class; and its probabilities as columns."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from common.files.labels import in_order
from common.settings import ClassColumns

K = TypeVar("K", bound=Hashable)

_CONFUSED_PAIRS = 15


def by_class(
    truth: Mapping[K, str], found: Mapping[K, str], where: Callable[[K], object] = str
) -> dict[str, Any]:
    """For `Scores.details`: each class's precision, recall and F1, and the most confused pairs.

    Args:
        truth: The class of each thing that has one. A thing may be a row, or a span of words.
        found: The class of each thing that the model has given one.
        where: Describes a thing, as an example of a confusion.
    """
    wanted, given = Counter(truth.values()), Counter(found.values())
    right = Counter(name for thing, name in truth.items() if found.get(thing) == name)
    mistaken: dict[tuple[str, str], list[K]] = {}
    for thing, name in truth.items():
        if (other := found.get(thing, name)) != name:
            mistaken.setdefault((name, other), []).append(thing)
    commonest = sorted(mistaken.items(), key=lambda pair: -len(pair[1]))[:_CONFUSED_PAIRS]
    return {
        "classes": {
            name: {**precision_and_recall(right[name], given[name], wanted[name]), "count": wanted[name]}
            for name in in_order(wanted | given)
        },
        "confused": [
            {"label": name, "prediction": other, "count": len(things), "example": where(things[0])}
            for (name, other), things in commonest
        ],
    }


def rows_by_class(rows: Sequence[Mapping[str, Any]], where: str | None = None) -> dict[str, Any]:
    """`by_class` for rows with a `label` and a `prediction`, each a class or a list of classes.

    `where` is the key that names a row. Without it, a row is named by its number from 0.
    """

    def things(key: str) -> Iterable[tuple[tuple[int, str], str]]:
        for number, row in enumerate(rows):
            # Each of several labels is a question of its own, so none is taken for another.
            if isinstance(row[key], list):
                yield from (((number, name), name) for name in row[key])
            else:
                yield (number, ""), str(row[key])

    def name(thing: tuple[int, str]) -> str:
        return f"{where} {rows[thing[0]][where]}" if where else f"row {thing[0]}"

    return by_class(dict(things("label")), dict(things("prediction")), name)


def precision_and_recall(right: int, given: int, wanted: int) -> dict[str, float]:
    """With their F1. A ratio of nothing is 0, as in scikit-learn and seqeval."""
    return {
        "precision": right / max(1, given),
        "recall": right / max(1, wanted),
        "f1": 2 * right / max(1, given + wanted),
    }


def class_columns(probabilities: ArrayLike, classes: Sequence[str], wanted: ClassColumns) -> dict[str, Any]:
    """What --top-k and --probabilities add to one row's prediction."""
    values, columns = np.asarray(probabilities, float), dict[str, Any]()
    for place, number in enumerate(np.argsort(-values, kind="stable")[: wanted.top_k or 0], 1):
        columns[f"class_{place}"] = classes[number]
        columns[f"probability_{place}"] = round(float(values[number]), 6)
    if wanted.probabilities:
        columns |= {f"p({name})": p for name, p in zip(classes, values.round(6).tolist(), strict=True)}
    return columns
