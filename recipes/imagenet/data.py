"""Finds the training, validation and test images that `--data` stands for."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.data import Purpose, key
from common.data.order import permute
from common.files.splits import SPLIT_NAMES
from common.runtime.errors import InputError, suggest
from common.runtime.runs import read_typed_record
from recipes.imagenet.config import ReadOptions, SplitOptions
from recipes.imagenet.formats import kaggle, named
from recipes.imagenet.formats.folders import LAYOUT, refuse_other_split_names, split_folders
from recipes.imagenet.images import FolderImages, Images, ShardImages
from recipes.imagenet.index import Index, entries

log = logging.getLogger(__name__)

PACK_RECORD = "images.json"


@dataclass(frozen=True)
class Packed:
    """What PACK_RECORD holds."""

    classes: list[str]
    splits: list[str]
    same_as: dict[str, str]
    """For shards with the files' own bytes, the folder's digest: a run may go on from either."""
    holdout: float | None
    split_seed: int


@dataclass(frozen=True)
class Corpus:
    """A run's class names and sets of images."""

    classes: list[str]
    train: Images
    scored: dict[str, Images]
    """`val`, `test`, or both."""

    @property
    def digests(self) -> dict[str, str]:
        """Each set's digest, by which a resume notices that the data has changed."""
        sets = {"train": self.train, **self.scored}
        return {f"the {name} set": images.digest for name, images in sets.items()}


def load_corpus(
    data: Path | None, cache_dir: Path | None, options: SplitOptions, encoding: str | None = None
) -> Corpus:
    """Lists the images of each split, and holds some out for validation if no split is there to score.

    `data` is a folder of classes or splits, a folder of shards, a data set's name, or None for the demo.
    `encoding` is that of a table of labels, in a layout that has one.
    """
    root = named.folder_for(data, cache_dir)
    if (root / PACK_RECORD).exists():
        packed = read_typed_record(root / PACK_RECORD, Packed)
        if options.holdout not in (None, packed.holdout) or options.split_seed not in (0, packed.split_seed):
            raise InputError(
                "shards are split when they are packed, so --holdout and --split-seed belong there"
            )
        sets = _shards(root, packed.classes, list(SPLIT_NAMES))
        return Corpus(packed.classes, sets.pop("train"), sets)

    folders = split_folders(root)
    if folders and "train" not in folders:
        raise InputError(f"{root} has {' and '.join(folders)} images, but no train folder")
    if not folders:
        refuse_other_split_names(root)
    index = Index(folders.get("train", root), cache_dir, options.skip_bad_images)
    classes = [group for group in index.groups if group]
    train = _labelled(index, classes, encoding)
    if len(classes) < 2:
        raise InputError(f"{index.root} needs a folder for each class, but has only {classes[0]}")
    scored = _scored_folders(folders, classes, cache_dir, options, encoding)
    if options.holdout and "val" in scored:
        raise InputError(f"--holdout makes a validation set, but {folders['val']} is one already")
    if options.holdout or not scored:
        held = _held_out(train, options.holdout or 0.1, options.split_seed)
        if held.any():
            scored = {"val": train.only(held), **scored}
        train = train.only(~held)
    sizes = ", ".join(f"{len(images)} {name}" for name, images in {"train": train, **scored}.items())
    some_classes = ", ".join(classes[:3]) + (", ..." if len(classes) > 3 else "")
    log.info("%d classes (%s); images: %s", len(classes), some_classes, sizes)
    return Corpus(classes, train, scored)


def load_scored(
    data: Path, cache_dir: Path | None, options: ReadOptions, classes: list[str], encoding: str | None = None
) -> dict[str, Images]:
    """The sets on which to score a model of these classes: val and test, or else the folder itself."""
    root = named.folder_for(data, cache_dir)
    if (root / PACK_RECORD).exists():
        scored = _shards(root, classes, ["val", "test"])
    elif folders := split_folders(root):
        scored = _scored_folders(folders, classes, cache_dir, options, encoding)
    else:
        scored = {"eval": _labelled(Index(root, cache_dir, options.skip_bad_images), classes, encoding)}
    if not scored:
        raise InputError(f"{root} has no labelled val or test images. To score train, give that folder.")
    return scored


def _scored_folders(
    folders: dict[str, Path],
    classes: list[str],
    cache_dir: Path | None,
    options: ReadOptions,
    encoding: str | None,
) -> dict[str, Images]:
    scored: dict[str, Images] = {}
    for name, folder in folders.items():
        if name == "test" and not any(entry.is_dir() for entry in entries(folder)):
            log.info("%s has no class folders, so it is not scored", folder)
        elif name != "train":
            scored[name] = _labelled(Index(folder, cache_dir, options.skip_bad_images), classes, encoding)
    return scored


def _labelled(index: Index, classes: list[str], encoding: str | None) -> FolderImages:
    """Labels each image by its folder, or by Kaggle's table where there are no class folders."""
    names, ids = index.groups, index.group_ids
    if names == [""] and (solution := kaggle.solution_for(index.root)):
        names, ids = kaggle.read_solution(solution, index, encoding)
    elif "" in names:
        loose = index.root / index.name(int(np.argmax(ids == names.index(""))))
        raise InputError(f"{loose} is in no class's folder. The layout is {LAYOUT}.")
    labels = np.array(_numbers(names, classes, index.root))[ids]
    return FolderImages(index, labels, np.arange(len(index)))


def _numbers(names: list[str], classes: list[str], where: Path) -> list[int]:
    """Class numbers, looked up by name, so that a class which a set lacks shifts no label."""
    numbers = {name: number for number, name in enumerate(classes)}
    if unseen := [name for name in names if name not in numbers]:
        hint = suggest(unseen[0], classes) if len(classes) < 1000 else "See --classes."
        raise InputError(f"{where} has the class {unseen[0]!r}, which the model is not trained on. {hint}")
    return [numbers[name] for name in names]


def _shards(root: Path, classes: list[str], wanted: list[str]) -> dict[str, Images]:
    packed = read_typed_record(root / PACK_RECORD, Packed)
    labels = _numbers(packed.classes, classes, root)
    present = [name for name in wanted if name in packed.splits or name == "train"]
    return {name: ShardImages(root / name, labels, packed.same_as) for name in present}


def _held_out(images: FolderImages, share: float, seed: int) -> np.typing.NDArray[np.bool_]:
    """A mask of validation rows: the same fraction of each class, and never a class's only image."""
    shuffled = permute(np.arange(len(images)), len(images), key(seed, Purpose.SPLIT))
    by_class = shuffled[np.argsort(images.labels[shuffled], kind="stable")]
    held = np.zeros(len(images), bool)
    for rows in np.split(by_class, np.cumsum(np.bincount(images.labels))[:-1]):
        wanted = max(1, round(share * len(rows)))
        held[rows[: min(wanted, len(rows) - 1)]] = True
    return held
