"""Small grey images of one size whose classes are numbers, as MNIST's are, decoded into memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from common.files import account, as_ids, content_id, digest_arrays, hold_out, row_id
from common.images import HOLDOUT_FLAGS, TABLE_FLAGS, LabelOptions, ReadOptions
from common.images.index import Index, index_input
from common.images.layouts import SPLITS, Labelled, read_sets
from common.images.pixels import BadImage, read_image
from common.images.sets import scored_sets
from common.runtime import InputError
from common.settings.unused import refuse_given
from common.training import Listing, Picture, Scores, show_mistakes

_FILE_FLAGS = (
    *TABLE_FLAGS,
    "labels",
    "encoding",
    "class_depth",
    "take_split",
    "skip_bad_rows",
    "skip_bad_images",
)
_NO_FILES = "no table or image file is read"


@dataclass(frozen=True)
class GreyCorpus:
    """A run's sets of images and labels."""

    train: TensorDataset
    scored: dict[str, TensorDataset]
    """`val`, `test`, or both."""
    digest: str
    unused: dict[str, str]
    """The flags that do nothing with this data, and why."""

    @classmethod
    def of(cls, sets: dict[str, TensorDataset], options: Any, are_files: bool = False) -> Self:
        """Holds training rows out if a flag asks, or if there is no other set to score."""
        digest = digest_arrays(tensor for rows in sets.values() for tensor in rows.tensors)
        is_named = not (options.data and options.data.exists())
        unread = (*_FILE_FLAGS, *("include", "exclude") * is_named)
        unused = dict.fromkeys(() if are_files else unread, _NO_FILES)
        train, scored = sets["train"], {name: rows for name, rows in sets.items() if name != "train"}
        if not (asked := options.asking_flag) and (scored or options.split_rule == "none"):
            return cls(train, scored, digest, unused | dict.fromkeys(HOLDOUT_FLAGS, "there is no --holdout"))
        if "val" in scored:
            raise InputError(f"{asked} makes a validation set, but {options.data} has one already")
        images, labels = (tensor.numpy() for tensor in train.tensors)
        held = hold_out(as_ids(b"".join(content_id(image.tobytes()) for image in images)), options, labels)
        return cls(
            TensorDataset(*train[~held]), {"val": TensorDataset(*train[held]), **scored}, digest, unused
        )

    def show_mistakes(self, scores: Scores | None) -> Iterator[Listing]:
        """For `Task.show`."""

        def cells(number: int, row: Any) -> dict[str, Any]:
            image = Image.fromarray(next(iter(self.scored.values())).tensors[0][number].numpy())
            shown = {name: row[name] for name in ("label", "prediction", "confidence")}
            return {"image": Picture.thumbnail(f"row {number}", image), "row": number, **shown}

        return show_mistakes(scores, cells)


def grey_id(image: torch.Tensor, label: int) -> str:
    return row_id(content_id(image.numpy().tobytes()).hex(), label)


def refuse_file_flags(options: object, *more: str) -> None:
    """For `eval` and `predict` on an IDX file."""
    refuse_given(options, [*_FILE_FLAGS, *more], _NO_FILES)


def grey_sets(
    data: Path, cache_dir: Path | None, options: LabelOptions, to_score: bool = False
) -> dict[str, TensorDataset]:
    """Images and labels by split, from class folders or a table. `to_score` takes those for `eval`."""
    if to_score:
        sets = scored_sets(data, cache_dir, options)
    elif "train" not in (sets := read_sets(data, cache_dir, options)):
        raise InputError(f"{data} has no IDX files, and no labelled train images")
    return {name: _decoded(name, sets[name]) for name in (*SPLITS, "eval") if name in sets}


def _decoded(name: str, images: Labelled) -> TensorDataset:
    if images.multi_label or not all(map(str.isdecimal, images.classes)):
        raise InputError(f"a label must be one number. For {images.classes[:3]}, use the imagenet recipe.")
    classes = f"{len(images.classes)} classes ({shorten(', '.join(images.classes), 60)})"
    account.note(f"{name}: {len(images):,} images in {classes}, from {images.origin.name}")
    labels = torch.tensor([*map(int, images.classes)])[images.labels]
    return TensorDataset(_stacked(images.index, images.rows), labels)


def grey_input(path: Path, cache_dir: Path | None, options: ReadOptions) -> tuple[list[str], torch.Tensor]:
    """For `predict`: the names and pixels of one image, or of all those below a folder."""
    rows = range(len(index := index_input(path, cache_dir, options)))
    return list(map(index.name, rows)), _stacked(index, rows)


def _stacked(index: Index, rows: Iterable[int]) -> torch.Tensor:
    images: list[Any] = []
    for row in rows:
        try:
            images.append(np.array(read_image(index.read(row)).convert("L")))
        except BadImage:
            raise InputError(f"{index.name(row)} has over 8 bits, so use the imagenet recipe") from None
        if images[-1].shape != images[0].shape:
            raise InputError(f"{index.name(row)} has {images[-1].shape} pixels, and others {images[0].shape}")
    return torch.from_numpy(np.stack(images))
