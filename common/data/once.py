"""Lets one process prepare data while the others wait.

They wait on a file lock and not at a barrier. So no process group is needed, a long build times nobody
out, a killed builder blocks nobody, and nodes with disks of their own each build a copy.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


@contextmanager
def one_at_a_time(path: StrPath) -> Iterator[None]:
    """Around code that skips its work once `path` is there, such as torchvision's `download=True`."""
    import fcntl  # Not on Windows, where the rest of this package works.

    path = Path(path).resolve()
    if path.exists() and not any(
        os.access(each, os.W_OK, effective_ids=True) for each in (path, path.parent)
    ):
        # Read-only, as data often is on compute nodes: there is no place for a lock, and no work to guard.
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        # Unlike flock, this dies with the process even if a worker that it forked lives on.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def build_once(folder: StrPath, build: Callable[[Path], object]) -> Path:
    """Every rank calls this. The first has `build` fill an empty folder, which then appears as `folder`."""
    folder = Path(folder)
    if any(folder.glob("*")):
        return folder
    with one_at_a_time(folder):
        if not any(folder.glob("*")):
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                for entry in [*partial.rglob("*"), partial]:
                    _flush(entry)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _flush(path: Path) -> None:
    if not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
