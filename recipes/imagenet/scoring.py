"""Top-1 and top-5 accuracy, or mean average precision for several labels, with every image scored once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.settings import ClassColumns, Machine
from common.training import Scores, predict_rows
from common.training.classes import class_columns, rows_by_class
from common.world import World
from recipes.imagenet.images import Images, Viewed
from recipes.imagenet.model import Classifier
from recipes.imagenet.views import CentreView, collate_by_shape

Batch = tuple[list[Tensor], Tensor, Tensor]

LOWER_IS_BETTER = {"accuracy": False, "top5": False, "loss": True, "map": False, "f1": False}
"""For each metric that --metric may name."""
METRICS = ("accuracy", "top5", "loss")
MULTI_LABEL_METRICS = ("map", "f1", "loss")


def score(model: Classifier, images: Images, machine: Machine, world: World) -> Scores:
    if model.card.multi_label:
        return _score_several(model, images, machine, world)
    rows = classify(model, images, machine, world)
    metrics = {
        "accuracy": sum(row["label"] == row["prediction"] for row in rows) / len(rows),
        "top5": sum(row["label"] in row["top5"] for row in rows) / len(rows),
        "loss": sum(row["loss"] for row in rows) / len(rows),
    }
    return Scores(metrics, rows, details=rows_by_class(rows, "file"))


def _score_several(model: Classifier, images: Images, machine: Machine, world: World) -> Scores:
    from sklearn.metrics import average_precision_score, f1_score  # Slow to import.

    names, outputs = zip(*_outputs(model, _all_logits, images, machine, world), strict=True)
    logits, labels = map(np.stack, zip(*outputs, strict=True))
    # A class that no image has would count as a precision of 0.
    precisions = [average_precision_score(labels[:, n], logits[:, n]) for n in np.flatnonzero(labels.any(0))]
    metrics = {
        "map": fmean(precisions or [math.nan]),
        "f1": float(f1_score(labels, logits > 0, average="micro", zero_division=0)),
        "loss": float(np.logaddexp(0, np.where(labels, -logits, logits).astype(float)).mean()),
    }
    classes = model.card.classes
    rows = [
        {
            "file": names[row],
            **_likely(logits[row], classes),
            "label": list(compress(classes, labels[row])),
        }
        for row in range(len(images))
    ]
    return Scores(metrics, rows, details=rows_by_class(rows, "file"))


def _likely(logits: NDArray[np.float32], classes: list[str]) -> dict[str, Any]:
    """The classes that are more likely than not, the likeliest first."""
    return {"prediction": [classes[n] for n in np.argsort(-logits, kind="stable") if logits[n] > 0]}


class _Named(Viewed):
    """A shard has each name beside its image, so a rank that asked later would read all images again."""

    def __getitem__(self, row: Any) -> Any:
        return super().__getitem__(row), self.images.name(row)


def _collate_named(rows: list[Any]) -> tuple[Batch, list[str]]:
    return collate_by_shape([viewed for viewed, _ in rows]), [name for _, name in rows]


def _outputs(model: Classifier, predict: Any, images: Images, machine: Machine, world: World) -> list[Any]:
    """Each image's name, and what `predict` gives for it."""

    def with_names(model: Classifier, named: tuple[Batch, list[str]]) -> Iterator[tuple[str, Any]]:
        return zip(named[1], predict(model, named[0]), strict=True)

    dataset = _Named(images, CentreView(model.card))
    with _without_kernel_search():
        return predict_rows(model, with_names, dataset, machine, world, collate=_collate_named)


def classify(
    model: Classifier, images: Images, machine: Machine, world: World, more: ClassColumns | None = None
) -> list[dict[str, Any]]:
    """A prediction for each image, with the columns that `more` asks for."""
    classes, several = model.card.classes, model.card.multi_label

    def describe(model: Classifier, batch: Batch) -> list[dict[str, Any]]:
        logits = _logits(model, batch)
        if several:
            rows = [_likely(row, classes) for row in logits.numpy(force=True)]
        else:
            rows = _best_five(logits, batch[2], classes)
        if more and more.needs_probabilities:  # Else they need not leave the device.
            chances = (logits.sigmoid() if several else logits.softmax(1)).numpy(force=True)
            rows = [row | class_columns(its, classes, more) for row, its in zip(rows, chances, strict=True)]
        return rows

    return [{"file": name, **row} for name, row in _outputs(model, describe, images, machine, world)]


def _logits(model: Classifier, batch: Batch) -> Tensor:
    by_shape, places, _ = batch
    return torch.cat([model(pixels) for pixels in by_shape])[places].float()


def _all_logits(model: Classifier, batch: Batch) -> Iterator[tuple[Any, ...]]:
    return zip(_logits(model, batch).numpy(force=True), batch[2].numpy(force=True), strict=True)


def _best_five(logits: Tensor, labels: Tensor, classes: list[str]) -> list[dict[str, Any]]:
    logs = logits.log_softmax(1)
    top = logs.topk(min(5, logs.shape[1]))
    columns = top.indices, top.values[:, 0].exp(), labels, -logs.gather(1, labels[:, None])[:, 0]
    return [
        {
            "prediction": classes[best[0]],
            "probability": round(probability, 6),
            "top5": [classes[number] for number in best],
            "label": classes[label],
            "loss": loss,
        }
        for best, probability, label, loss in zip(*(column.tolist() for column in columns), strict=True)
    ]


@contextmanager
def _without_kernel_search() -> Iterator[None]:
    """cuDNN would search anew for each of the many shapes of rectangular batches."""
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = searches
