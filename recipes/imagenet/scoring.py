"""Top-1 and top-5 accuracy, with every image scored once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from common.settings import Machine
from common.training import Scores, predict_rows
from common.world import World
from recipes.imagenet.images import Images, Viewed
from recipes.imagenet.model import Classifier
from recipes.imagenet.views import CentreView, collate_by_shape

LOWER_IS_BETTER = {"accuracy": False, "top5": False, "loss": True}
"""For each metric that --metric may name."""
METRICS = tuple(LOWER_IS_BETTER)


def score(model: Classifier, images: Images, machine: Machine, world: World) -> Scores:
    rows = classify(model, images, machine, world)
    metrics = {
        "accuracy": sum(row["label"] == row["prediction"] for row in rows) / len(rows),
        "top5": sum(row["label"] in row["top5"] for row in rows) / len(rows),
        "loss": sum(row["loss"] for row in rows) / len(rows),
    }
    return Scores(metrics, rows)


def classify(model: Classifier, images: Images, machine: Machine, world: World) -> list[dict[str, Any]]:
    dataset, classes = Viewed(images, CentreView(model.card)), model.card.classes
    with _without_kernel_search():
        outputs = predict_rows(model, _best_five, dataset, machine, world, collate=collate_by_shape)
    return [
        {
            "file": images.name(row),
            "prediction": classes[best[0]],
            "probability": round(probability, 6),
            "top5": [classes[number] for number in best],
            "label": classes[label],
            "loss": loss,
        }
        for row, (best, probability, label, loss) in enumerate(outputs)
    ]


def _best_five(model: Classifier, batch: tuple[list[Tensor], Tensor, Tensor]) -> Iterator[tuple[Any, ...]]:
    by_shape, places, labels = batch
    logs = torch.cat([model(pixels) for pixels in by_shape])[places].float().log_softmax(1)
    best = logs.topk(min(5, logs.shape[1]))
    columns = best.indices, best.values[:, 0].exp(), labels, -logs.gather(1, labels[:, None])[:, 0]
    return zip(*(column.tolist() for column in columns), strict=True)


@contextmanager
def _without_kernel_search() -> Iterator[None]:
    """cuDNN would search anew for each of the many shapes of rectangular batches."""
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = searches
