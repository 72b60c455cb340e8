"""torchvision's ImageFolder layout: a folder for each split, and in it a folder for each class."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from common.data.shard_index import tars_in
from common.files.splits import SPLIT_NAMES, split_named
from common.runtime.errors import InputError
from recipes.imagenet.config import LabelOptions
from recipes.imagenet.formats import devkit, kaggle, tars
from recipes.imagenet.formats.labelled import PLAIN_TABLE, Labelled
from recipes.imagenet.index import Index, entries

log = logging.getLogger(__name__)

LAYOUT = "train/CLASS/IMAGE and val/CLASS/IMAGE"
_MORE_SPLIT_NAMES = {"test": "testing"}
# Such folders hold a part of the images, and say nothing of their class.
_PART = r"(.*[\W_])?(images?|imgs?|photos?|jpe?g|png|data|part|batch|shard|chunk|fold|devkit_t"
_PART += r"|train(ing)?|test(ing)?|val(id(ation)?)?)[\W_]*\d*"


def read_sets(
    root: Path, wanted: Collection[str], options: LabelOptions, cache_dir: Path | None, encoding: str | None
) -> dict[str, Labelled]:
    """The `wanted` sets that have labels, or without folders for splits, `root` itself as "train"."""
    if not (folders := split_folders(root)):
        if "train" in wanted:
            refuse_other_split_names(root)
        folders, wanted = {"train": root}, ["train"]
    sets = {}
    for split, folder in ((split, folder) for split, folder in folders.items() if split in wanted):
        has_folders = bool(_folders_in(folder))
        if not has_folders and (shards := tars_in(folder)):
            sets[split] = tars.labelled(shards, cache_dir, options.skip_bad_images, split != "test")
        elif split == "test" and not has_folders:
            log.info("%s has no class folders, so it is not scored", folder)
        else:
            index = Index(folder, cache_dir, options.skip_bad_images, depth=options.class_depth)
            sets[split] = _labelled(index, options.class_depth, encoding)
    return {split: labelled for split, labelled in sets.items() if labelled}


def _labelled(index: Index, depth: int, encoding: str | None) -> Labelled:
    """By each image's folder, or in ImageNet's flat validation folder by Kaggle's table or the devkit."""
    names, ids = index.groups, index.group_ids
    if names == [""] and (solution := kaggle.solution_for(index.root)):
        names, ids = kaggle.read_solution(solution, index, encoding)
    elif names == [""] and (kit := devkit.devkit_for(index.root)):
        names, ids = devkit.read_labels(kit, index)
    elif "" in names:
        loose = index.root / index.name(int(np.argmax(ids == names.index(""))))
        raise InputError(f"{loose} is in no class's folder. The layout is {LAYOUT}.\n{PLAIN_TABLE}")
    elif len(index.deeper) > len(names):
        log.warning(
            "%s: the classes are the %d folders such as %s. For the %d below them, such as %s, give"
            " --class-depth %d.",
            *(index.root, len(names), names[0], len(index.deeper), index.deeper[0], depth + 1),
        )
    return Labelled(index, np.arange(len(index)), names, ids, index.root)


def has_class_folders(root: Path) -> bool:
    """Whether the training images lie in folders whose names may be classes, as images_001 may not."""
    train = next((path for path in _folders_in(root) if split_named(path.name.lower()) == "train"), root)
    return sum(not re.fullmatch(_PART, path.name.lower()) for path in _folders_in(train)) > 1


def split_folders(root: Path) -> dict[str, Path]:
    """The folders of "train", "val" and "test" that `root` has. Empty if its folders are classes."""
    root = kaggle.images_folder(root)
    inside = _folders_in(root)
    found = {}
    for split in SPLIT_NAMES:
        matches = [path for path in inside if split_named(path.name.lower(), _MORE_SPLIT_NAMES) == split]
        matches = matches or [path for path in inside if path.name == f"ILSVRC2012_img_{split}"]
        if len(matches) > 1:
            raise InputError(f"{root} has both {matches[0].name} and {matches[1].name}; keep one")
        if matches:
            found[split] = matches[0]
    # Without folders of their own, `test` and `train` are classes, like `valid` beside `invalid`.
    if not any(_folders_in(folder) or tars_in(folder) for folder in found.values()):
        return found if any(map(kaggle.solution_for, found.values())) else {}
    if unused := [path.name for path in inside if path not in found.values() and "devkit" not in path.name]:
        log.warning("%s: %s is not named train, val or test, and is not used", root, ", ".join(unused[:5]))
    return found


def refuse_other_split_names(root: Path) -> None:
    """Raises if folders such as seg_train and seg_test would be taken for two classes."""
    names = sorted(folder.name for folder in _folders_in(root))
    trains = [name for name in names if re.search("train", name, re.IGNORECASE)]
    tests = [name for name in names if name not in trains and re.search("test|val", name, re.IGNORECASE)]
    # Among many classes with images of their own, train and test_tube are just things.
    if trains and tests and (len(names) <= 5 or _folders_in(root / trains[0])):
        shown = ", ".join(sorted(trains + tests))
        raise InputError(
            f"{root} has {shown}, which look like splits. The layout is {LAYOUT}.\n{PLAIN_TABLE}"
        )


def _folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in entries(folder) if entry.is_dir()]
