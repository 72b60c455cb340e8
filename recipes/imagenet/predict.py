"""Scores and applies a saved or pretrained model: validation, and `samestep eval`, `predict` and `export`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.files import read_lines
from common.formats.image_folders import plain_name
from common.images import pixels
from common.images.index import GivenFiles, index_input
from common.images.networks import Card
from common.images.pretrained import load_pretrained
from common.images.sets import Images, choose_depth, load_scored, peaks_of
from common.runtime import InputError
from common.serving.onnx import write_onnx
from common.settings import Machine
from common.settings.unused import refuse_given
from common.training import (
    AveragePrecision,
    Input,
    Scores,
    class_metrics,
    confidence_of,
    predict_file,
    predict_set,
    read_weights,
    rows_by_class,
    score_sets,
    with_class_columns,
)
from common.world import World
from recipes.imagenet.config import EvalConfig, PredictConfig
from recipes.imagenet.data import Viewed, centre_view, stack
from recipes.imagenet.model import Classifier, unused_by_fit, viewed

Row = dict[str, Any]

METRICS = ("accuracy", "top5", "loss")
MULTI_LABEL_METRICS = ("map", "f1", "loss")


def score(model: Classifier, images: Images, machine: Machine, world: World) -> Scores:
    """Top-1 and top-5 accuracy, or mean average precision for several labels. Every image counts once."""
    classes, multi_label = model.card.classes, model.card.multi_label

    def describe(logits: Tensor, labels: Tensor) -> Iterator[Row]:
        scores, truths = logits.numpy(force=True), labels.numpy(force=True)
        if multi_label:
            precision.add(scores, truths)
            losses = np.logaddexp(0, np.where(truths, -scores, scores).astype(float)).mean(1).tolist()
        else:
            losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
        for row, truth, loss in zip(scores, truths, losses, strict=True):
            if multi_label:  # In the prediction's order, so that the two are equal where it is right.
                label: Any = [classes[n] for n in sorted(np.flatnonzero(truth), key=lambda n: -row[n])]
            else:
                label = classes[truth]
            judged = {"confidence": confidence_of(row, multi_label), "label": label, "loss": loss}
            yield pixels.likeliest(row, classes, multi_label) | judged

    with AveragePrecision(world) as precision:
        rows = _rows(model, describe, images, machine, world)
        metrics = class_metrics(rows, classes) | {"loss": fmean(row["loss"] for row in rows)}
        if multi_label:
            metrics["map"] = precision.mean()
        else:
            metrics["top5"] = fmean(row["label"] in row["top5"] for row in rows)
    names = MULTI_LABEL_METRICS if multi_label else METRICS
    return Scores({name: metrics[name] for name in names}, rows, details=rows_by_class(rows, "file"))


def evaluate(folder: Path | None, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder`, or without one the pretrained `--model`."""
    model = _load(folder, config).to(world.device)
    card = model.card
    sets = load_scored(config.data, config.cache_dir, config, card.classes, card.multi_label)
    if card.bit_depth is None and (peaks := peaks_of(sets.values())):
        model.card = card.with_depth(choose_depth(peaks))
    score_sets(sets, lambda images: score(model, images, config, world), config, world)


def predict(folder: Path | None, config: PredictConfig, world: World) -> None:
    """Classifies one image, or all images below a folder."""
    index = index_input(config.input, config.cache_dir, config)
    model = _load(folder, config).to(world.device)

    def label(rows: list[int]) -> list[Row]:
        return _classify(model, GivenFiles(rows, index), config, world)

    predict_file(config, lambda: map(Input, range(len(index))), label, world, classes=model.card.classes)


def predictor(
    folder: Path | None, config: PredictConfig, world: World
) -> Callable[[Sequence[Any]], list[Row]]:
    """A function from image files, as paths or as their bytes, to their predictions."""
    model = _load(folder, config).to(world.device)
    return lambda files: _classify(model, GivenFiles(files), config, world)


def to_onnx(folder: Path, out: Path) -> Path:
    """Writes the network for ONNX Runtime, and returns the script that prepares its input."""
    model = Classifier.load(folder)
    card, generator = model.card, torch.Generator().manual_seed(0)

    def batch(count: int, wider: int = 0) -> dict[str, Tensor]:
        # Blotches, since sharp noise drives a network's logits far beyond those of any photo.
        coarse = 255 * torch.rand(count, 3, 5, 5, generator=generator)
        shape = card.size, card.size + wider * card.rectangular
        images = torch.nn.functional.interpolate(coarse, shape, mode="bilinear")
        return {"pixel_values": model.normalised(images)}

    free = {0: "batch"} | ({2: "height", 3: "width"} if card.rectangular else {})
    network = model.network.to(memory_format=torch.contiguous_format)
    write_onnx(network, [batch(2, 32), batch(1), batch(3, 64)], free, out)
    card.save(out)
    if card.bit_depth is None:  # transformers' processors would clip 16-bit values, without a word.
        card.save_preprocessor(out)
    return Path(pixels.__file__)


def _load(folder: Path | None, options: EvalConfig | PredictConfig) -> Classifier:
    for name, reason in unused_by_fit(options).items():
        refuse_given(options, [name], reason)
    source = folder or str(options.model)
    if folder:
        card, weights = Card.load(folder), read_weights(folder)
    else:
        card, weights = load_pretrained(str(source), options.eval_size)
    if not card.classes:
        raise InputError(f"{source} has no classifier, so it must be trained first")
    if options.classes:
        lines = read_lines(options.classes, options.encoding)
        names = [plain_name(line.split()[0]) for line in lines if line.strip()]
        if not len(names) == len(set(names)) == len(card.classes):
            raise InputError(
                f"{options.classes} names {len(set(names))} classes on {len(names)} lines, but {source} has"
                f" {len(card.classes)}"
            )
        card = replace(card, classes=names)
    model = Classifier(viewed(card, options).with_depth(options.bit_depth))
    model.take(weights, card.classes, source)
    model.check_sizes()
    return model


def _classify(model: Classifier, images: GivenFiles, config: PredictConfig, world: World) -> list[Row]:
    classes, multi_label = model.card.classes, model.card.multi_label

    def describe(logits: Tensor, _: Tensor) -> list[Row]:
        rows = (pixels.likeliest(row, classes, multi_label) for row in logits.numpy(force=True))
        return with_class_columns(rows, logits, classes, config, multi_label)

    return list(_rows(model, describe, images, config, world))


class _Named(Viewed):
    """A shard has each name beside its image, so a rank that asked later would read all images again."""

    def __getitem__(self, row: Any) -> Any:
        image, label = super().__getitem__(row)
        ids = {} if isinstance(self.images, GivenFiles) else {"id": self.images.row_id(row)}
        return image, label, {"file": self.images.name(row), **ids}


def collate_by_shape(rows: list[tuple[Tensor, int, Row]]) -> tuple[list[Tensor], Tensor, Tensor, list[Row]]:
    """A batch for each aspect ratio; then each row's place in those, its label and its names."""
    images, labels, names = zip(*rows, strict=True)
    order = sorted(range(len(rows)), key=lambda place: images[place].shape)
    batches = [stack(list(alike)) for _, alike in groupby((images[place] for place in order), Tensor.size)]
    return batches, torch.tensor(order).argsort(), torch.tensor(labels), list(names)


def _rows(
    model: Classifier,
    describe: Callable[[Tensor, Tensor], Iterable[Row]],
    images: Images | GivenFiles,
    machine: Machine,
    world: World,
) -> Sequence[Row]:
    """Each image's name, with what `describe` makes of its batch's logits and labels. No logits are kept."""

    def predict(model: Classifier, batch: Any) -> Iterator[Row]:
        by_shape, places, labels, names = batch
        logits = torch.cat([model(alike) for alike in by_shape])[places].float()
        return (named | row for named, row in zip(names, describe(logits, labels), strict=True))

    dataset = _Named(images, partial(centre_view, model.card))
    # cuDNN would search anew for each of the many shapes of rectangular batches.
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        return predict_set(model, predict, dataset, machine, world, collate=collate_by_shape)
    finally:
        torch.backends.cudnn.benchmark = searches
