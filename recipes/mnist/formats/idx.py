"""MNIST's IDX format: a type, the dimensions, and then the values."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.files.downloads import downloaded
from common.files.text import read_bytes
from common.runtime.errors import InputError, suggest


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """Of a plain or gzipped file: 3 dimensions for images, and 1 for labels."""
    raw, start = read_bytes(path), 4 + 4 * dimensions
    if raw[:4] != bytes([0, 0, 8, dimensions]) or len(raw) < start:
        raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
    shape = np.frombuffer(raw[4:start], ">u4").tolist()
    if not 0 < math.prod(shape) == len(raw) - start:
        raise InputError(
            f"{path} should hold {' x '.join(map(str, shape))} bytes, but has {len(raw) - start}"
        )
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape).copy()


def find_idx(folder: Path, name: str) -> Path:
    """The file for a name such as `train-images`, however its ending is spelt, also in torchvision's raw/."""
    for place in ("", "raw/", "*/raw/", f"{name}*/"):
        found = sorted(path for path in folder.glob(f"{place}{name}[-.]idx*") if path.is_file())
        if len({path.parent for path in found}) > 1:
            raise InputError(
                f"both {found[0].parent} and {found[-1].parent} have IDX files; give one of them"
            )
        if found:
            return found[0]
    raise InputError(f"{folder} is not a folder with an IDX file named {name}-idx…")


def torchvision_idx(cache_dir: Path | None, name: str) -> Path:
    """The folder with the IDX files of mnist or fashion-mnist."""
    from torchvision import datasets

    kinds = {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST}
    if not (kind := kinds.get(name)):
        raise InputError(f"{name} is neither a folder nor a named data set. {suggest(name, kinds)}")
    files = f"{', '.join(file for file, _ in kind.resources)} from {kind.mirrors[0]}"
    by_hand = f"{files}, and put them in {kind.__name__}/raw"
    return Path(downloaded(cache_dir, name, lambda root: kind(root, download=True).raw_folder, by_hand))
