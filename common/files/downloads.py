"""Public data sets, through torchvision's downloaders, once for each cache folder."""

from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar

from common.data import one_at_a_time
from common.errors import InputError, suggest
from common.files.cache import cache_folder

T = TypeVar("T")


def downloaded(cache_dir: Path | None, name: str, load: Callable[[Path], T], by_hand: str) -> T:
    """`load` fetches into a folder what isn't there yet. `by_hand` names the files, and where they go."""
    folder = cache_folder(cache_dir) / "downloads" / name
    try:
        with one_at_a_time(folder):
            return load(folder)
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        raise InputError(
            f"can't download {name}: {str(error).strip().splitlines()[-1]}\n"
            f"On a machine with a network, fetch {by_hand} under {folder}."
        ) from None


def torchvision_idx(cache_dir: Path | None, name: str) -> Path:
    """The folder with the IDX files of mnist or fashion-mnist."""
    from torchvision import datasets

    kinds = {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST}
    if not (kind := kinds.get(name)):
        raise InputError(f"{name} is neither a folder nor a named data set. {suggest(name, kinds)}")
    files = f"{', '.join(file for file, _ in kind.resources)} from {kind.mirrors[0]}"
    by_hand = f"{files}, and put them in {kind.__name__}/raw"
    return Path(downloaded(cache_dir, name, lambda root: kind(root, download=True).raw_folder, by_hand))
