"""Public data sets, fetched once for each cache folder."""

from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar

from common.data import one_at_a_time
from common.files.atomic import writing
from common.files.cache import cache_folder
from common.runtime.errors import DiskFull, InputError
from common.runtime.waiting import working

T = TypeVar("T")


def downloaded(cache_dir: Path | None, name: str, load: Callable[[Path], T], by_hand: str) -> T:
    """`load` fetches into a folder what isn't there yet. `by_hand` names the files, and where they go."""
    folder = cache_folder(cache_dir) / "downloads" / name
    try:
        with writing(folder), working(f"fetching {name}"), one_at_a_time(folder):
            return load(folder)
    except DiskFull:
        raise
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        raise InputError(
            f"can't download {name}: {(str(error).strip() or repr(error)).splitlines()[-1]}\n"
            f"On a machine with a network, fetch {by_hand} under {folder}."
        ) from None
