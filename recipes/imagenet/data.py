"""What the model sees of an image: all of it, or else a random crop in training and the centre in evaluation.

Pixels stay bytes, channels last, until they are on the device. common/images finds the files and labels.
"""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from common.data import Draws, ShareLoader, SyntheticDataset, generators_restored
from common.images.networks import Card
from common.images.pixels import BadImage, read_image
from common.images.sets import pack as pack  # `samestep pack` looks for it here.
from common.runtime import InputError
from common.training import Indexable
from recipes.imagenet.config import Config, Crop
from recipes.imagenet.speed import fast_jpeg  # Delete this line with speed/fast_jpeg.py.

# Damaged metadata does no harm, and would be reported in every epoch.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")

# For a card's filter, the one that is most like it among those that torch has for bytes on any device.
_FILTERS = {"nearest": "nearest-exact", "box": "bilinear", "hamming": "bilinear", "lanczos": "bicubic"}


@dataclass(frozen=True)
class Viewed:
    """A dataset of (image, label). In training, a row is asked for together with its phase's crop."""

    images: Any
    """Has `read(row)` for a file's bytes and its label, and `name(row)`."""
    view: Callable[[bytes, Any], Any]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int | tuple[int, Crop]) -> Any:
        row, crop = index if isinstance(index, tuple) else (index, None)
        data, label = self.images.read(row)
        try:
            return self.view(data, crop), label
        except BadImage as fault:
            raise InputError(f"{self.images.name(row)} {fault}") from None

    def read_ahead(self, rows: Sequence[int]) -> None:
        """The loader says which rows come next, so that those in an object store are fetched meanwhile."""
        if hasattr(self.images, "read_ahead"):
            self.images.read_ahead(rows)


class TrainingView:
    """The training transform, from a file's bytes: a crop or the whole image, and its augmentation."""

    def __init__(self, config: Config, card: Card) -> None:
        self._flips, self._filter = config.flip, _FILTERS.get(card.interpolation, card.interpolation)
        self.bit_depth, self._fit = card.bit_depth, config.fit
        self._mean = [round(255 * colour) for colour in card.mean]  # It becomes zero on the device.
        self._transforms: list[Callable[[Tensor], Tensor]] = []
        if config.augment == "trivial":
            self._transforms.append(v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR))
        if config.erase:
            self._transforms.append(v2.RandomErasing(config.erase, value=self._mean))

    def __call__(self, data: bytes, crop: Crop) -> Tensor:
        choose_box, pixels = partial(self.box, crop), None
        pixels = fast_jpeg.decode_crop(data, choose_box, crop.size)  # Delete this line with it.
        if pixels is None:
            whole = np.array(read_image(data, self.bit_depth))
            top, left, height, width = choose_box(*whole.shape[:2])
            pixels = whole[top : top + height, left : left + width]
        return self.finish(torch.from_numpy(pixels).permute(2, 0, 1), crop.size)

    def box(self, crop: Crop, height: int, width: int) -> tuple[int, int, int, int]:
        """The top, left, height and width of the part that is seen."""
        return random_box(height, width, crop.min_scale) if self._fit == "own" else (0, 0, height, width)

    def finish(self, image: Tensor, size: int) -> Tensor:
        """Resizes and augments an image that is cropped already, on whichever device it is."""
        sides = [size, size]
        if self._fit == "pad":
            sides = [max(1, round(side / (max(image.shape[1:]) / size))) for side in image.shape[1:]]
        if image.is_cuda:
            image = v2.functional.resize(image, sides, v2.InterpolationMode(self._filter))
        else:  # With the colours innermost, torch resizes bytes with vector instructions.
            batch = image[None].contiguous(memory_format=torch.channels_last)
            smooths = self._filter != "nearest-exact"
            image = torch.nn.functional.interpolate(batch, sides, mode=self._filter, antialias=smooths)[0]
        if self._fit == "pad":
            tall, wide = size - sides[0], size - sides[1]
            margins = [wide // 2, tall // 2, wide - wide // 2, tall - tall // 2]
            image = v2.functional.pad(image, margins, self._mean)
        if self._flips and random.random() < 0.5:
            image = image.flip(2)
        for transform in self._transforms:
            image = transform(image)
        return image


def random_box(height: int, width: int, min_scale: float) -> tuple[int, int, int, int]:
    """RandomResizedCrop's top, left, height and width: at least `min_scale` of the area, and 3:4 to 4:3."""
    for _ in range(10):
        side = math.sqrt(height * width * random.uniform(min_scale, 1))
        stretch = (4 / 3) ** random.uniform(-0.5, 0.5)
        tall, wide = round(side / stretch), round(side * stretch)
        if 0 < tall <= height and 0 < wide <= width:
            return random.randint(0, height - tall), random.randint(0, width - wide), tall, wide
    # After ten misses, the largest central box of an allowed shape, as in torchvision.
    tall, wide = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - tall) // 2, (width - wide) // 2, tall, wide


def centre_view(card: Card, data: bytes, _: object = None) -> Tensor:
    """The evaluation transform. An export's script runs the same code."""
    return torch.from_numpy(card.centre(card.read(data))).permute(2, 0, 1)


def stack(images: list[Tensor]) -> Tensor:
    """Stacks images of one size into a batch in the channels-last memory format."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)


def collate(rows: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    return stack([image for image, _ in rows]), torch.tensor([label for _, label in rows])


def sample_batch(dataset: Indexable, count: int, crop: Crop, seed: int) -> Any:
    """Loads a batch of random training rows, and leaves the random generators as they were."""
    rows = np.random.default_rng(seed).choice(len(dataset), min(len(dataset), count), replace=False)
    with generators_restored():
        return next(ShareLoader(dataset, collate, seed).batches([Draws(0, rows, rows, crop)])).batch


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mixed(images: Tensor, labels: Tensor, classes: int, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Mixup or CutMix within a micro-batch, for which the step has seeded `random`. Targets become shares."""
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
        foreign = images[patch].numel() / images.numel()  # The border may have cut the patch.
    own = labels if labels.ndim > 1 else labels[:, None] == torch.arange(classes, device=labels.device)
    return images, own.float().lerp(own.float().roll(distance, 0), foreign)


def _span(length: int, share: float) -> slice:
    centre, half = random.randrange(length), int(length * share / 2)
    return slice(max(0, centre - half), centre + half)


class Noise:
    """`--data synthetic`: images that cost nothing to load, to measure the model alone."""

    def __len__(self) -> int:
        return 1_281_167  # As ImageNet, so that epochs and schedules are alike.

    def __getitem__(self, index: tuple[int, Crop]) -> tuple[Tensor, int]:
        return _noise(len(self), index[1].size)[index[0]]


@cache
def _noise(rows: int, size: int) -> SyntheticDataset:
    return SyntheticDataset(rows, (3, size, size), 1000, dtype=torch.uint8, memory_format=torch.channels_last)
