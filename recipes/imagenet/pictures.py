"""The report's part: a batch as the network gets it."""

import io
from collections.abc import Iterator

import numpy as np
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from common.data import Draws, ShareLoader, seed_generators
from common.data.seeding import generators_restored
from common.data.shares import Indexable
from common.training import Exhibit, Picture, Scores
from recipes.imagenet.config import Config
from recipes.imagenet.mixing import mixed
from recipes.imagenet.phases import Crop
from recipes.imagenet.views import collate


def show(dataset: Indexable, classes: list[str], config: Config, scores: Scores | None) -> Iterator[Exhibit]:
    rows = np.random.default_rng(0).choice(len(dataset), min(len(dataset), 16), replace=False)
    draws = Draws(0, rows, rows, Crop(min(config.image_size, 112), config.min_scale))
    pixels, labels = next(ShareLoader(dataset, collate, config.seed).batches([draws])).batch
    if config.mixup or config.cutmix:
        with generators_restored():
            seed_generators(config.seed)
            pixels = mixed(pixels.float(), labels, len(classes), config.mixup, config.cutmix)[0].byte()
    to_pil_image(make_grid(pixels, pad_value=255)).save(file := io.BytesIO(), "png")
    yield Picture("An augmented batch", file.getvalue())
