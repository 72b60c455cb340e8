"""Trains an image classifier: `launch/train.sh imagenet --data imagenet`."""

import io
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from common.cli import train_as_script
from common.data import Phase, generators_restored, seed_generators
from common.files import digest_arrays
from common.images import SplitOptions
from common.images.networks import Card, with_synchronised_norms
from common.images.sets import load_corpus
from common.runtime import InputError
from common.training import (
    Exhibit,
    Indexable,
    Objective,
    Picture,
    Scores,
    Task,
    Validation,
    choose_metric,
    kept_preprocessing,
    seed_weights,
    show_mistakes,
    train,
)
from common.world import World
from recipes.imagenet.config import Config, Crop
from recipes.imagenet.data import Noise, TrainingView, Viewed, collate, mixed, sample_batch
from recipes.imagenet.model import Classifier, first_weights, unused_beside, unused_by_fit, viewed
from recipes.imagenet.predict import METRICS, MULTI_LABEL_METRICS, score

log = logging.getLogger(__name__)

_FOR_FILES = (
    "store_cache",
    "gpu_decode",
    "flip",
    "augment",
    "erase",
    "min_scale",
    "balance_classes",
    *vars(SplitOptions()),
)
_UNUSED_BY_NOISE = dict.fromkeys(_FOR_FILES, "--data synthetic reads no images")


def loss_sum(model: Classifier, pixels: Tensor, labels: Tensor, config: Config) -> Tensor:
    images, smoothing = model.normalised(pixels), config.label_smoothing
    if config.mixup or config.cutmix:
        images, labels = mixed(images, labels, len(model.card.classes), config.mixup, config.cutmix)
    logits = model.logits(images).float()
    if model.card.multi_label:
        targets = labels.float() * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / logits.shape[1]
    return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    # A typo, or a missing decoder, is named before the images are read.
    choose_metric(config.metric, "accuracy", {*METRICS, *MULTI_LABEL_METRICS})
    if config.gpu_decode:
        from recipes.imagenet.speed import gpu_jpeg

        gpu_jpeg.decoder_for(world.device)
    is_noise = config.data and str(config.data) == "synthetic" and not config.data.exists()
    corpus = None if is_noise else load_corpus(config.data, config.cache_dir, config, config.store_cache)
    classes, scored = (corpus.classes, corpus.scored) if corpus else (list(map(str, range(1000))), {})
    multi_label = bool(corpus and corpus.multi_label)
    metrics = MULTI_LABEL_METRICS if multi_label else METRICS

    # A set that is smaller than a step would be dropped whole.
    most = len(corpus.train) if corpus and config.drop_last and not config.sync_bn else None
    begins_at = "epoch" if config.epochs else "step"
    phases = [
        Phase(**{begins_at: start}, global_batch=min(batch, most or batch), size=crop)  # type: ignore[arg-type]
        for start, (batch, crop) in config.parsed_phases().items()
    ]

    kept = kept_preprocessing(config, world)  # A fork keeps its parent's, and the loop loads its weights.
    seed_weights(config.seed)
    origin, weights = first_weights(config)
    card = origin.preprocessed_like(Card.load(kept) if kept else origin)
    card = replace(card, classes=classes, multi_label=multi_label, size=config.image_size)
    card = viewed(corpus.with_depth(card, config.bit_depth) if corpus else card, config)
    model, sizes = Classifier(card, config.drop_path), [phase.size.size for phase in phases]
    log.info("%s, trained at %s pixels and scored at %d", card.architecture, str(sizes)[1:-1], card.size)
    inputs = corpus.digests if corpus else {"the data": "synthetic"}
    unused = (corpus.unused if corpus else _UNUSED_BY_NOISE) | unused_by_fit(config)
    added = model.take(weights, origin.classes, config.init_from or config.model) if weights else []
    if weights:
        inputs["the first weights"] = digest_arrays(weights.values())
        unused = unused | unused_beside(origin, config)
    model.check_sizes(sizes)
    if config.sync_bn and not config.plan_only:
        _check_sync_bn(config, world)
        model.network = with_synchronised_norms(model.network, card)
    if config.exact and world.device.type == "cuda":
        model.check_repeatable_on_cuda()
    # Shapes change only with the phase, so searching for the fastest kernels pays.
    torch.backends.cudnn.benchmark = not config.exact

    view = TrainingView(config, card)
    dataset = Viewed(corpus.train, view) if corpus else Noise()
    undecoded = Viewed(corpus.train, gpu_jpeg.keep_encoded) if corpus and config.gpu_decode else None
    if config.whiten and not weights:
        from recipes.imagenet.speed.whitening import whiten

        whiten(model, dataset, phases[-1].size, config.seed)

    def sums(model: Classifier, batch: tuple[Any, Tensor]) -> dict[str, Tensor]:
        pixels = gpu_jpeg.decode_batch(batch[0], view, world.device) if undecoded else batch[0]
        return {"loss": loss_sum(model, pixels, batch[1], config)}

    def describe(row: int) -> list[str]:
        assert corpus
        label = corpus.train.read(row)[1]
        numbers = [label] if isinstance(label, int) else np.flatnonzero(label).tolist()
        return [corpus.train.name(row), "|".join(classes[number] for number in numbers)]

    def mistake(number: int, row: Mapping[str, Any]) -> dict[str, Any]:
        image = model.card.read(next(iter(scored.values())).read(number)[0])
        shown = {name: row[name] for name in ("label", "prediction", "confidence", "file")}
        return {"image": Picture.thumbnail(row["file"], image), **shown}

    def show(scores: Scores | None) -> list[Exhibit]:
        return [*show_mistakes(scores, mistake), *_augmented_batch(dataset, len(classes), config)]

    task = Task(
        recipe=__package__,
        inputs=inputs,
        unused=unused | ({"pretrained": "--fork goes on with its parent's weights"} if config.fork else {}),
        dataset=undecoded or dataset,
        collate=gpu_jpeg.collate if undecoded else collate,
        weights=corpus.balanced_weights() if corpus and config.balance_classes else None,
        phases=phases,
        repeats=config.repeats,
        min_rows=2,
        objective=Objective(sums, counts={"loss": lambda batch: len(batch[1])}, steady_shapes=True),
        head=model.head,
        named_rows=model.named_rows,
        save_preprocessing=card.save,
        loads_init_from=True,
        added=added,
        evaluations={name: partial(score, model, images, config, world) for name, images in scored.items()},
        shared_rows=corpus.shared if corpus else {},
        validation=Validation.on({"val"} & scored.keys(), choose_metric(config.metric, metrics[0], metrics)),
        baseline=bool(weights) and not added,
        export=model.save,
        exported_part="network",
        reload=Classifier.load,
        describe=describe if corpus else None,
        row_id=corpus.train.row_id if corpus else None,
        show=show,
    )
    return model, task


def _check_sync_bn(config: Config, world: World) -> None:
    # The ranks meet in every BatchNorm, so each needs as many micro-batches as the others.
    least_rows = 2 * (config.micro_batches or world.size)
    too_small = any(batch < least_rows for batch, _ in config.parsed_phases().values())
    if (config.micro_batches or 0) % world.size or too_small or (config.device_batch or 4) < 4:
        raise InputError(
            f"--sync-bn needs the same number of micro-batches on all {world.size} ranks, with 2 images"
            " or more in each. See --micro-batches, --global-batch and --device-batch."
        )
    if world.device.type != "cuda":
        raise InputError("--sync-bn needs CUDA: torch has no synchronised BatchNorm for the CPU")
    if world.size > 1 and not world.has_process_group:
        raise InputError(f"--sync-bn does not work through {world.engine}; use torchrun or Accelerate")


def _augmented_batch(dataset: Indexable, classes: int, config: Config) -> Iterator[Picture]:
    """For the report: a batch as the network gets it."""
    crop = Crop(min(config.image_size, 112), config.min_scale)
    pixels, labels = sample_batch(dataset, 16, crop, config.seed)
    if config.mixup or config.cutmix:
        with generators_restored():
            seed_generators(config.seed)
            pixels = mixed(pixels.float(), labels, classes, config.mixup, config.cutmix)[0].byte()
    to_pil_image(make_grid(pixels, pad_value=255)).save(file := io.BytesIO(), "png")
    yield Picture("An augmented batch", file.getvalue())


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
