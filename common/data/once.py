"""Lets one process prepare data while the others wait.

They wait on a file lock and not at a barrier. So no process group is needed, a long build times nobody
out, a killed builder blocks nobody, and nodes with disks of their own each build a copy.
"""

import errno
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]

# What Lustre without its flock option, and NFS without its lock daemon, answer.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def one_at_a_time(path: StrPath) -> Iterator[None]:
    """A context that only one process is inside at a time. On a file system without locks, it only warns.

    Put it around code that skips its work once that is done, such as torchvision's `download=True`.

    Args:
        path: The file or folder that the code makes. The lock is a hidden file beside it.
    """
    with _locked(Path(path), "Let one process finish there before you start several."):
        yield


@contextmanager
def _locked(path: Path, advice: str) -> Iterator[bool]:
    """Yields whether other processes are kept out."""
    import fcntl  # Not on Windows, where the rest of this package works.

    path = path.resolve()
    if path.exists() and not any(
        os.access(each, os.W_OK, effective_ids=True) for each in (path, path.parent)
    ):
        # Read-only, as data often is on compute nodes: there is no place for a lock, and no work to guard.
        yield True
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        is_locked = True
        try:
            # Unlike flock, this dies with the process even if a worker that it forked lives on.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            log.warning("%s can't be locked (%s). %s", path, error.strerror, advice)
            is_locked = False
        yield is_locked


def build_once(folder: StrPath, build: Callable[[Path], object]) -> Path:
    """Builds a folder unless it has content already, and returns its path. Every rank calls this.

    Args:
        folder: Where the result goes. It appears whole or not at all.
        build: Fills the empty folder that it is given. Only the first process to arrive calls it, or on a
            file system without locks, each that finds no result yet.
    """
    folder = Path(folder)
    if any(folder.glob("*")):
        return folder
    with _locked(folder, "Each process builds a copy, and the first one to finish is kept.") as is_alone:
        # Another process may have built it while this one waited for the lock.
        if not any(folder.glob("*")):
            own = "" if is_alone else f"-{uuid.uuid4().hex}"
            _build_beside(folder, folder.with_name(f".{folder.name}.partial{own}"), build)
    return folder


def _build_beside(folder: Path, partial: Path, build: Callable[[Path], object]) -> None:
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        # Without this, a power cut could leave the renamed folder with empty files.
        for entry in [*partial.rglob("*"), partial]:
            _flush(entry)
        try:
            partial.rename(folder)
        except OSError:
            if not any(folder.glob("*")):  # Otherwise another process has finished first.
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _flush(path: Path) -> None:
    if not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
