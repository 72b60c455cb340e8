"""WebDataset's tar shards as an indexable dataset, so that every promise holds for them."""

import glob
import hashlib
import io
import os
import re
import tarfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from . import shard_fields
from .once import StrPath
from .shard_index import is_indexed, look_up, read_index, split_name, tars_in

# Opening a file is slow on a cluster's file system, but a process may often hold only 1,024.
_MOST_OPEN_FILES = 256


class TarShards(Dataset[Any]):
    """WebDataset tars as a map-style dataset. A row is a dict of `__key__` and the sample's fields.

    Args:
        source: A folder of tars, a list of tars, a glob, or a pattern such as `train-{000..146}.tar`.
        transform: Applied to each row's dict.
        decode: Reads text, integers, JSON and NumPy arrays as such. All else stays bytes.
    """

    def __init__(
        self,
        source: StrPath | Iterable[StrPath],
        transform: Callable[..., Any] | None = None,
        *,
        decode: bool = True,
    ) -> None:
        self.transform, self.decode = transform, decode
        folder = Path(source) if isinstance(source, str | os.PathLike) else None
        if folder and is_indexed(folder):
            shards, self._spans = read_index(folder)
            self.paths = [folder.absolute() / shard.name for shard in shards]
        else:
            self.paths = [path.absolute() for path in _find(source)]
            shards, self._spans = look_up(self.paths)
        if not len(self._spans):
            raise ValueError(f"{self.paths[0]} and the other tars hold no samples, such as 0001.jpg")
        self._ends = np.cumsum([shard.rows for shard in shards])
        self.fingerprint = hashlib.sha256("".join(shard.sha256 for shard in shards).encode()).hexdigest()[:16]
        """Of the content, so that a saved position holds for a copy, and for no other data."""
        self._files = _OpenFiles()

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int | tuple[int, Any]) -> Any:
        """In a phase with a size, the transform is given the sample and the size."""
        row, *size = index if isinstance(index, tuple) else (index,)
        row = range(len(self))[row]
        path, (start, stop) = (
            self.paths[self._ends.searchsorted(row, side="right")],
            self._spans[row].tolist(),
        )
        try:
            sample = self._parse(os.pread(self._files.descriptor(path), stop - start, start))
        except (tarfile.TarError, ValueError, EOFError) as error:
            raise ValueError(f"{path}: can't read row {row}, at byte {start}: {error}") from None
        return self.transform(sample, *size) if self.transform else sample

    def _parse(self, data: bytes) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        with tarfile.TarFile(fileobj=io.BytesIO(data)) as tar:
            for member in tar:
                if named := split_name(member):
                    sample["__key__"], field = named
                    value = data[member.offset_data : member.offset_data + member.size]
                    try:
                        sample[field] = shard_fields.decode(field, value) if self.decode else value
                    except ValueError as error:
                        raise ValueError(f"{member.name}: {error}; decode=False gives bytes") from None
            if not sample or tar.offset != len(data):
                raise ValueError("the shard is damaged, or has changed since it was indexed")
        return sample


def _find(source: StrPath | Iterable[StrPath]) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        if not (paths := [path for entry in source for path in _find(entry)]):
            raise ValueError("the list of shards is empty")
        return paths
    name = os.fspath(source)
    if Path(name).is_file():
        return [Path(name)]
    if braces := re.search(r"\{(\d+)\.\.(\d+)\}", name):
        numbers = range(int(braces[1]), int(braces[2]) + 1)
        return _find([name.replace(braces[0], str(n).zfill(len(braces[1])), 1) for n in numbers])
    # Path.glob takes no absolute pattern.
    paths = tars_in(Path(name)) if Path(name).is_dir() else sorted(map(Path, glob.glob(name)))  # noqa: PTH207
    if not paths:
        raise ValueError(f"there is no tar file at {name}")
    return paths


class _OpenFiles:
    """Forked workers share the descriptors, which is safe since pread moves no file position."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}
        weakref.finalize(self, _close, self._descriptors)

    def descriptor(self, path: Path) -> int:
        if path not in self._descriptors:
            if len(self._descriptors) == _MOST_OPEN_FILES:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            self._descriptors[path] = os.open(path, os.O_RDONLY)
        return self._descriptors[path]

    def __reduce__(self) -> tuple[type["_OpenFiles"], tuple[()]]:
        return _OpenFiles, ()


def _close(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
