"""torchvision's ImageFolder layout: a folder for each split, and in it a folder for each class."""

import logging
import re
from pathlib import Path

from common.files.splits import SPLIT_NAMES, split_named
from common.runtime.errors import InputError
from recipes.imagenet.formats import kaggle
from recipes.imagenet.index import entries

log = logging.getLogger(__name__)

LAYOUT = "train/CLASS/IMAGE and val/CLASS/IMAGE"
_MORE_SPLIT_NAMES = {"test": "testing"}


def split_folders(root: Path) -> dict[str, Path]:
    """The folders of "train", "val" and "test" that `root` has. Empty if its folders are classes."""
    root = kaggle.images_folder(root)
    inside = _folders_in(root)
    found = {}
    for split in SPLIT_NAMES:
        matches = [path for path in inside if split_named(path.name.lower(), _MORE_SPLIT_NAMES) == split]
        if len(matches) > 1:
            raise InputError(f"{root} has both {matches[0].name} and {matches[1].name}; keep one")
        if matches:
            found[split] = matches[0]
    # Without folders of their own, `test` and `train` are classes, like `valid` beside `invalid`.
    if not any(map(_folders_in, found.values())):
        return found if any(map(kaggle.solution_for, found.values())) else {}
    if unused := [folder.name for folder in inside if folder not in found.values()]:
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
        raise InputError(f"{root} has {shown}, which look like splits. The layout is {LAYOUT}.")


def _folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in entries(folder) if entry.is_dir()]
