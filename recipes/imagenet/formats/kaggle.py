"""ImageNet as Kaggle ships it: the validation images in one folder, and their classes in a table."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.files.tables import read_table
from common.runtime.errors import InputError
from recipes.imagenet.index import Index, plain_name

_PATH_TO_IMAGES = ("ILSVRC", "Data", "CLS-LOC")


def is_layout(root: Path) -> bool:
    """Its other tables, of boxes, are not tables of labels."""
    return images_folder(root) != root or any(root.glob("LOC_val_solution.csv*"))


def images_folder(root: Path) -> Path:
    """The folder with train/ and val/, given any on the way down to it. Else `root` itself."""
    below = (root.joinpath(*_PATH_TO_IMAGES[depth:]) for depth in range(len(_PATH_TO_IMAGES)))
    return next((folder for folder in below if folder.is_dir()), root)


def solution_for(folder: Path) -> Path | None:
    """The table with the labels of a validation folder, if a folder above it has one."""
    if not folder.name.lower().startswith("val"):
        return None
    above = folder.absolute().parents[: len(_PATH_TO_IMAGES) + 1]
    return next((path for parent in above for path in sorted(parent.glob("LOC_val_solution.csv*"))), None)


def read_solution(
    path: Path, index: Index, encoding: str | None = None
) -> tuple[list[str], NDArray[np.int64]]:
    """The sorted class names, and for each image of `index` the position of its class among them."""
    table = read_table(path, ["ImageId", "PredictionString"], encoding=encoding)
    columns = ("ImageId", "PredictionString") if table.has_header else ("1", "2")
    classes: dict[str, str] = {}
    for row, (image, boxes) in enumerate(zip(*map(table.column, columns), strict=True)):
        # A class and a box, for each of the objects, which are all of one class.
        name = plain_name(next(iter(boxes.split()), ""))
        if not name or classes.setdefault(plain_name(image.strip()), name) != name:
            raise InputError(f"{table.where(row)}: {image} needs one class")
    stems = [plain_name(Path(index.name(row)).stem) for row in range(len(index))]
    if unlisted := [stem for stem in stems if stem not in classes]:
        raise InputError(f"{path} lacks {len(unlisted)} of the images in {index.root}, such as {unlisted[0]}")
    names, ids = np.unique([classes[stem] for stem in stems], return_inverse=True)
    return names.tolist(), ids
