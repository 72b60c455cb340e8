"""The training loss, with mixup and CutMix among the rows of one micro-batch."""

import math
import random

import torch
from torch import Tensor, nn

from recipes.imagenet.config import Config
from recipes.imagenet.model import Classifier


def loss_sum(model: Classifier, pixels: Tensor, labels: Tensor, config: Config) -> Tensor:
    images, targets = model.normalised(pixels), labels
    if config.mixup or config.cutmix:
        images, targets = mixed(images, labels, len(model.card.classes), config.mixup, config.cutmix)
    logits = model.logits(images).float()
    if model.card.multi_label:
        smoothed = targets.float() * (1 - config.label_smoothing) + config.label_smoothing / 2
        losses = nn.functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="sum")
        return losses / logits.shape[1]
    return nn.functional.cross_entropy(
        logits, targets, reduction="sum", label_smoothing=config.label_smoothing
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mixed(images: Tensor, labels: Tensor, classes: int, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Draws from `random`, which the step has seeded for this micro-batch. Returns each class's share."""
    # Half a batch away, since neighbours may be repeats of one image.
    distance = len(images) // 2
    partners = images.roll(distance, 0)
    if mixup and (not cutmix or random.random() < 0.5):
        foreign = random.betavariate(mixup, mixup)
        images = images.lerp(partners, foreign)
    else:
        side = math.sqrt(random.betavariate(cutmix, cutmix))
        patch = ..., _span(images.shape[2], side), _span(images.shape[3], side)
        images = images.clone()
        images[patch] = partners[patch]
        # The border may have cut the patch.
        foreign = images[patch].numel() / images.numel()
    own = (
        labels if labels.ndim > 1 else labels[:, None] == torch.arange(classes, device=labels.device)
    ).float()
    return images, own.lerp(own.roll(distance, 0), foreign)


def _span(length: int, share: float) -> slice:
    centre, half = random.randrange(length), int(length * share / 2)
    return slice(max(0, centre - half), centre + half)
