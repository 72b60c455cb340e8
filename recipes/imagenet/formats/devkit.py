"""The labels of ImageNet's validation images, from the official ILSVRC2012_devkit_t12, unpacked or not."""

import io
import re
import tarfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.files.text import check_inflation
from common.runtime.errors import InputError
from recipes.imagenet.index import Index

IMAGES = r"ILSVRC2012_val_(\d{8})\.JPEG"
_NAME = "ILSVRC2012_devkit_t12"
_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")


def devkit_for(folder: Path) -> Path | None:
    """The devkit in a folder of validation images, or beside it."""
    places = (
        above / f"{_NAME}{end}" for above in (folder, folder.absolute().parent) for end in ("", ".tar.gz")
    )
    return next((path for path in places if path.exists()), None)


def read_labels(devkit: Path, index: Index) -> tuple[list[str], NDArray[np.int64]]:
    """The sorted synsets, and for each image of `index` the position of its own among them."""
    import scipy.io  # Slow to import.

    try:
        meta, truth = _contents(devkit)
        # The devkit's own numbers are not in the synsets' order, which models use.
        synsets = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        synset_of = {int(entry["ILSVRC2012_ID"]): str(entry["WNID"]) for entry in synsets}
        by_image = dict(enumerate((synset_of[int(number)] for number in truth.split()), 1))
    except (
        OSError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        tarfile.TarError,
        zlib.error,
        scipy.io.matlab.MatReadError,
    ) as error:
        raise InputError(f"{devkit} has no readable {' and '.join(_FILES)} ({error!r})") from None
    labels = []
    for name in map(index.name, range(len(index))):
        if not (numbered := re.fullmatch(IMAGES, name)) or int(numbered[1]) not in by_image:
            raise InputError(f"{index.root / name} is not one of the validation images that {devkit} labels")
        labels.append(by_image[int(numbered[1])])
    names, ids = np.unique(labels, return_inverse=True)
    return names.tolist(), ids


def _contents(devkit: Path) -> list[bytes]:
    if devkit.is_dir():
        return [(devkit / name).read_bytes() for name in _FILES]
    with tarfile.open(devkit) as archive:
        members = [archive.getmember(f"{_NAME}/{name}") for name in _FILES]
        check_inflation(devkit, sum(member.size for member in members), devkit.stat().st_size)
        return [(archive.extractfile(member) or io.BytesIO()).read() for member in members]
