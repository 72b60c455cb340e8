"""`samestep pack imagenet`: a few large files in place of a million small ones."""

import io
import logging
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from common.data import TarShards, write_shards
from common.files.atomic import filled_whole
from common.files.threads import map_in_threads
from common.runtime.runs import write_record
from common.runtime.waiting import counted
from recipes.imagenet.config import PackConfig
from recipes.imagenet.data import PACK_RECORD, Packed, load_corpus
from recipes.imagenet.decoding import decode
from recipes.imagenet.images import Images
from recipes.imagenet.jpeg import plain_header

log = logging.getLogger(__name__)


def pack(config: PackConfig) -> None:
    """Writes each split as tar shards, with a record of the classes beside them."""
    corpus = load_corpus(config.data, config.cache_dir, config, config.encoding)
    sets, same_as = {"train": corpus.train, **corpus.scored}, {}
    with filled_whole(config.out, last=PACK_RECORD) as folder:
        for name, images in sets.items():
            log.info("packing %d %s images", len(images), name)
            shards = write_shards(_samples(images, config), folder / name)
            if not config.max_size:
                same_as[TarShards(shards).fingerprint] = images.digest
        write_record(
            folder / PACK_RECORD,
            asdict(
                Packed(
                    corpus.classes, list(sets), same_as, config.holdout, config.split_seed, corpus.multi_label
                )
            ),
        )
    log.info("train on them with --data %s", config.out)


def _samples(images: Images, config: PackConfig) -> Iterator[dict[str, Any]]:
    """In the folder's order, so that a step holds the same images from either."""
    samples = map_in_threads(partial(_sample, images, config), range(len(images)))
    return counted(samples, "packing", len(images), "images")


def _sample(images: Images, config: PackConfig, row: int) -> dict[str, Any]:
    data, label = images.read(row)
    if config.max_size:
        data = _capped(data, config.max_size, config.quality)
    labels = {"cls": label} if isinstance(label, int) else {"json": np.flatnonzero(label).tolist()}
    return {"jpg": data, **labels, "txt": images.name(row)}


def _capped(data: bytes, most: int, quality: int) -> bytes:
    """The image with its longer side at most `most` pixels. One that is small enough keeps its bytes."""
    header = plain_header(data)
    if header and max(header.height, header.width) <= most:
        return data
    image = Image.fromarray(decode(data))
    if max(image.size) <= most:
        return data
    image.thumbnail((most, most), Image.Resampling.BICUBIC, reducing_gap=None)
    file = io.BytesIO()
    image.save(file, "jpeg", quality=quality, optimize=True)
    return file.getvalue()
