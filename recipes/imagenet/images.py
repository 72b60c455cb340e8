"""Labelled image files, in a folder or in shards, and the dataset that decodes them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from common.data import TarShards
from common.files.digest import digest_arrays, digest_value
from common.runtime.errors import InputError
from recipes.imagenet.decoding import BadImage
from recipes.imagenet.index import Index, plain_name
from recipes.imagenet.phases import Crop


class Images(Protocol):
    """A set of labelled images. `read` gives a row's undecoded bytes and its class number."""

    @property
    def digest(self) -> str: ...
    def __len__(self) -> int: ...
    def read(self, row: int) -> tuple[bytes, int]: ...
    def name(self, row: int) -> str: ...


@dataclass(frozen=True)
class FolderImages:
    """`Images` that are files below a folder."""

    index: Index
    labels: NDArray[np.int64]
    rows: NDArray[np.int64]
    """Those of the index that this set has."""

    @property
    def digest(self) -> str:
        return digest_value([self.index.digest, digest_arrays([self.labels, self.rows])])

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, row: int) -> tuple[bytes, int]:
        return self.index.read(self.rows[row]), int(self.labels[row])

    def name(self, row: int) -> str:
        return plain_name(self.index.name(self.rows[row]))

    def only(self, chosen: NDArray[np.bool_]) -> Self:
        """The subset that a mask picks."""
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen])


class ShardImages:
    """`Images` in the tar shards that `samestep pack` wrote."""

    def __init__(self, folder: Path, labels: list[int], same_as: dict[str, str]) -> None:
        """`labels` renumbers the stored classes. `same_as` gives a folder's digest for a fingerprint."""
        try:
            self._shards, self._labels = TarShards(folder), labels
        except ValueError as error:
            raise InputError(str(error)) from None
        self._names: dict[int, str] = {}
        self.digest = same_as.get(self._shards.fingerprint, self._shards.fingerprint)

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, row: int) -> tuple[bytes, int]:
        sample = self._sample(row)
        return sample["jpg"], self._labels[sample["cls"]]

    def name(self, row: int) -> str:
        # Each validation asks again, and a name costs the reading of its image.
        if row not in self._names:
            self._names[row] = self._sample(row)["txt"]
        return self._names[row]

    def _sample(self, row: int) -> dict[str, Any]:
        try:
            sample: dict[str, Any] = self._shards[row]
        except ValueError as error:
            raise InputError(str(error)) from None
        if not {"jpg", "txt"} <= sample.keys() or sample.get("cls") not in range(len(self._labels)):
            raise InputError(f"{self._shards.paths[0].parent}: row {row} is not as `samestep pack` writes it")
        return sample


@dataclass(frozen=True)
class Viewed:
    """Rows of (image, label). In training, a row is asked for together with its phase's crop."""

    images: Images
    view: Callable[[bytes, Any], Any]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int | tuple[int, Crop]) -> tuple[Any, int]:
        row, crop = index if isinstance(index, tuple) else (index, None)
        data, label = self.images.read(row)
        try:
            return self.view(data, crop), label
        except BadImage as fault:
            raise InputError(f"{self.images.name(row)} {fault}") from None
