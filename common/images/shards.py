"""`samestep pack`: a few large files in place of a million small ones, and the reading of those."""

import hashlib
import io
import logging
import shlex
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.data import TarShards, write_shards
from common.files import as_ids, row_id
from common.files.threads import map_in_threads
from common.images import PackOptions
from common.images.index import as_input_errors, plain_jpeg
from common.images.layouts import Label, Labelled, no_such_class
from common.images.pixels import read_image
from common.runtime import InputError, counted
from common.runtime.atomic import filled_whole
from common.runtime.runs import read_typed_record, write_record

log = logging.getLogger(__name__)

PACK_RECORD = "images.json"


@dataclass(frozen=True, kw_only=True)
class Packed:
    """What PACK_RECORD holds."""

    classes: list[str]
    splits: list[str]
    same_as: dict[str, str] = field(default_factory=dict)
    """For shards with the files' own bytes, the folder's digest, so that a run may go on from either."""
    holdout: float | None
    split_seed: int
    multi_label: bool = False
    peaks: tuple[int, int] | None = None
    bit_depth: int | None = None
    """That with which 16-bit images were shrunk into JPEGs."""
    shared: dict[str, int] = field(default_factory=dict)


class ShardImages:
    """One set of the images that `samestep pack` wrote."""

    def __init__(
        self, folder: Path, packed: Packed, classes: list[str], cache: tuple[Path, int] | None
    ) -> None:
        """The labels are numbered as a model's `classes`. `cache` is passed to `TarShards`."""
        with as_input_errors():
            self._shards = TarShards(folder, cache=cache)
        numbers = {name: number for number, name in enumerate(classes)}
        if unseen := [name for name in packed.classes if name not in numbers]:
            raise InputError(no_such_class(unseen[0], classes, folder))
        self._numbers = [numbers[name] for name in packed.classes]
        self._mask_width = len(classes) if packed.multi_label else None
        self._latest: tuple[int, dict[str, Any]] = -1, {}
        self.digest = packed.same_as.get(self._shards.fingerprint, self._shards.fingerprint)

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, row: int) -> tuple[bytes, Label]:
        with as_input_errors():
            sample = self._shards[row]
        stored = [sample.get("cls")] if self._mask_width is None else sample.get("json", [None])
        if not {"jpg", "txt"} <= sample.keys() or not all(n in range(len(self._numbers)) for n in stored):
            raise InputError(f"{self._shards.paths[0].parent}: row {row} is not as `samestep pack` writes it")
        self._latest, numbers = (row, sample), [self._numbers[each] for each in stored]
        if self._mask_width is None:
            return sample["jpg"], numbers[0]
        return sample["jpg"], [number in numbers for number in range(self._mask_width)]

    def name(self, row: int) -> str:
        return str(self._sample(row).get("txt", ""))

    def row_id(self, row: int) -> str:
        """As in the folder, unless the image was shrunk."""
        sample = self._sample(row)
        return row_id(sample["txt"], int(as_ids(hashlib.sha256(sample["jpg"]).digest()[:8])[0]))

    def _sample(self, row: int) -> Any:
        # A name costs the reading of its image, unless that was the last one read.
        latest, sample = self._latest
        with as_input_errors():
            return sample if latest == row else self._shards[row]

    def read_ahead(self, rows: Sequence[int]) -> None:
        """Fetches these rows from an object store in the background."""
        self._shards.read_ahead(rows)


def open_shards(
    root: Path,
    wanted: Collection[str],
    classes: list[str] | None = None,
    cache: tuple[Path, int] | None = None,
) -> tuple[Packed, dict[str, ShardImages]]:
    """The record and the `wanted` sets, by default with their own classes. Only training uses the `cache`."""
    packed = read_typed_record(root / PACK_RECORD, Packed)
    return packed, {
        name: ShardImages(root / name, packed, classes or packed.classes, cache if name == "train" else None)
        for name in wanted
        if name in packed.splits or name == "train"
    }


def write_packed(sets: dict[str, Labelled | ShardImages], record: Packed, options: PackOptions) -> None:
    """Writes each set in its own order, so that a step holds the same images as from the folder."""
    with filled_whole(options.out, last=PACK_RECORD) as folder:
        for name, images in sets.items():
            log.info("packing %d %s images", len(images), name)
            samples = map_in_threads(partial(_sample, images, options, record.bit_depth), range(len(images)))
            shards = write_shards(counted(samples, "packing", len(images), "images"), folder / name)
            if not options.max_size:
                record.same_as[TarShards(shards).fingerprint] = images.digest
        write_record(folder / PACK_RECORD, asdict(record))
    log.info("train on them with --data %s", shlex.quote(str(options.out)))


def _sample(
    images: Labelled | ShardImages, options: PackOptions, depth: int | None, row: int
) -> dict[str, Any]:
    (data, label), most = images.read(row), options.max_size
    # An image that is small enough keeps its bytes. A JPEG's header shows that without decoding.
    may_be_larger = most and not ((header := plain_jpeg(data)) and max(header[:2]) <= most)
    if most and may_be_larger and max((image := read_image(data, depth)).size) > most:
        image = Image.fromarray(np.array(image))  # Without the file's metadata.
        image.thumbnail((most, most), Image.Resampling.BICUBIC, reducing_gap=None)
        image.save(file := io.BytesIO(), "jpeg", quality=options.quality, optimize=True)
        data = file.getvalue()
    labels = {"cls": label} if isinstance(label, int) else {"json": np.flatnonzero(label).tolist()}
    return {"jpg": data, **labels, "txt": images.name(row)}
