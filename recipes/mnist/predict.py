"""Scoring, for training and for `samestep eval`, `predict` and `export`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from common.files import write_rows
from common.formats.image_folders import ENDINGS
from common.images.grey import grey_id, grey_input, grey_sets, refuse_file_flags
from common.runtime import InputError
from common.serving.onnx import write_onnx
from common.settings import Machine
from common.training import Scores, confidence_of, predict_rows, read_weights, rows_by_class, score_sets
from common.world import World
from recipes.mnist.config import EvalConfig, PredictConfig
from recipes.mnist.data import has_image_files, load
from recipes.mnist.exported.onnx import as_bytes
from recipes.mnist.formats.idx import read_idx
from recipes.mnist.model import Network


def classify(model: Network, rows: TensorDataset, machine: Machine, world: World) -> list[int]:
    """The predicted class of each image, in order."""
    model.check(*rows.tensors)
    return predict_rows(model, lambda model, batch: model(batch[0]).argmax(1).tolist(), rows, machine, world)


def judge(model: Network, batch: list[Tensor]) -> Iterator[dict[str, Any]]:
    images, labels = batch
    logits = model(images).float()
    losses = nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
    for image, label, row, loss in zip(
        images.cpu(), labels.tolist(), logits.cpu().numpy(), losses, strict=True
    ):
        guess = {"prediction": int(row.argmax()), "confidence": confidence_of(row)}
        yield {"id": grey_id(image, label), **guess, "label": label, "loss": loss}


def score(model: Network, rows: TensorDataset, machine: Machine, world: World) -> Scores:
    """Accuracy, with every image counted once on any number of ranks."""
    model.check(*rows.tensors)
    predictions = predict_rows(model, judge, rows, machine, world)
    accuracy = sum(row["prediction"] == row["label"] for row in predictions) / len(predictions)
    return Scores({"accuracy": accuracy}, predictions, details=rows_by_class(predictions))


def saved_model(folder: Path) -> Network:
    """Rebuilds the network from a folder that a run saved."""
    weights = read_weights(folder)
    model = Network(*weights["shape"].tolist())
    model.load_state_dict(weights)
    return model


def evaluate(folder: Path, config: EvalConfig, world: World) -> None:
    """Scores a saved model on a data set's test images, or on a folder of classes."""
    if has_image_files(config.data):
        sets = grey_sets(config.data, config.cache_dir, config, to_score=True)
    else:
        refuse_file_flags(config)
        sets = {"test": load(config.data, "t10k", config)}
    model = saved_model(folder).to(world.device)
    score_sets(sets, lambda rows: score(model, rows, config, world), config, world)


def predictor(folder: Path, config: PredictConfig, world: World) -> Callable[[Any], list[dict[str, Any]]]:
    """A function from images, as arrays of bytes, to their predictions."""
    model = saved_model(folder).to(world.device)

    def label(images: Any) -> list[dict[str, Any]]:
        try:
            rows = TensorDataset(torch.from_numpy(as_bytes(images)))
        except ValueError as error:
            raise InputError(str(error)) from None
        return [{"prediction": guess} for guess in classify(model, rows, config, world)]

    return label


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Classifies the images of an IDX file, an image file, or all those below a folder."""
    if config.input.is_dir() or config.input.name.lower().endswith(ENDINGS):
        names, images = grey_input(config.input, config.cache_dir, config)
        found = predictor(folder, config, world)(images)
        rows = [{"file": name, **row} for name, row in zip(names, found, strict=True)]
    else:
        refuse_file_flags(config, "include", "exclude")
        rows = predictor(folder, config, world)(read_idx(config.input, dimensions=3))
    world.on_main(lambda: write_rows(config.output, rows))


def to_onnx(folder: Path, out: Path) -> None:
    """For `samestep export`. The model takes `pixels` as bytes, by image, row and column."""
    model = saved_model(folder)
    images = torch.randint(256, (5, *model.shape[:2].tolist()), dtype=torch.uint8)
    write_onnx(model, [{"pixels": images[:count]} for count in (2, 1, 5)], {0: "batch"}, out)
