"""Lists and checks the images below a folder once, into a cache that all processes map."""

import hashlib
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from common.data.machine import allowed_cores
from common.files.cache import cached
from common.files.digest import digest_files
from common.files.ragged import Ragged, write_ragged
from common.runtime.errors import InputError
from recipes.imagenet.decoding import BadImage, NotAnImage, decode
from recipes.imagenet.fast_jpeg import plain_jpeg

log = logging.getLogger(__name__)

# A file with one of these endings must be an image. Any other is one if its content says so.
_ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".heic",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".ppm",
)
_STRAYS = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin")
_MOST_BYTES = 2**30
# Beyond so many files, only the folders' dates show that the listing is out of date.
_WATCHED_FILES = 50_000
_CHUNK = 1024


class Index:
    """The images in the order of their names. A group is a folder directly below the root."""

    def __init__(self, root: Path, cache_dir: Path | None, most_bad: int, alone: str | None = None) -> None:
        """With `alone`, only that file of the folder."""
        self.root = root.absolute()
        code = digest_files(
            Path(__file__).with_name(f"{name}.py") for name in ("index", "decoding", "fast_jpeg")
        )
        key = [code, os.fsencode(self.root), _dates(self.root, alone)]
        self._folder = cached(cache_dir, "images", key, lambda empty: _build(empty, self.root, alone))
        summary = json.loads((self._folder / "summary.json").read_text())
        _report(summary["faults"], most_bad, self._folder)
        if not summary["groups"]:
            raise InputError(f"{self.root / (alone or '')} holds no image")
        self.groups: list[str] = summary["groups"]
        self.digest: str = summary["digest"]
        """Of the images' content and relative names."""
        self._names = Ragged(self._folder / "names")
        self.group_ids, self._sizes = np.load(self._folder / "groups_and_sizes.npy")

    def __len__(self) -> int:
        return len(self._names)

    def name(self, row: int) -> str:
        return os.fsdecode(self._names[row].tobytes())

    def read(self, row: int) -> bytes:
        path = self.root / self.name(row)
        with suppress(FileNotFoundError):
            if len(data := path.read_bytes()) == self._sizes[row]:
                return data
        raise InputError(
            f"{path} has changed or gone since it was listed. Remove {self._folder} to list anew."
        )


def _report(faults: list[str], most: int, cache: Path) -> None:
    if len(faults) > most:
        advice = f"Damaged images: {len(faults)}. Use --skip-bad-images {len(faults)}, or mend them"
        advice += f" (and if they are still named then, remove {cache})."
        raise InputError("\n".join([*faults[:20], advice]))
    if faults:
        log.warning("damaged images left out: %d\n%s", len(faults), "\n".join(faults[:100]))


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Without what systems and editors leave behind, in an order that every file system agrees on."""
    try:
        with os.scandir(folder) as listing:
            kept = [entry for entry in listing if entry.name[0] != "." and entry.name.lower() not in _STRAYS]
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    return sorted(kept, key=lambda entry: plain_name(entry.name))


def plain_name(name: str) -> str:
    """macOS stores an accent as a character of its own, and a name may hold bytes that are not UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder above it")
    for entry in entries(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file() or entry.is_symlink():
            yield prefix + entry.name


def _dates(root: Path, alone: str | None) -> str:
    """Tells whether the cache is current. A run knows its data by the digest, and never by this."""
    names = [alone] if alone else ["", *islice(_walk(root), _WATCHED_FILES)]
    dates = hashlib.sha256()
    for name in names if alone else [*names, *(entry.name for entry in entries(root) if entry.is_dir())]:
        with suppress(OSError):
            status = (root / name).stat()
            dates.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return dates.hexdigest()


def _inspect(path: Path) -> tuple[int, bytes] | str | None:
    """An image's size and digest, or what is wrong with it. None for a file that is no image."""
    claims_to_be_one = path.name.lower().endswith(_ENDINGS)
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise NotAnImage("is larger than 1 GiB")
        data = path.read_bytes()
        jpeg = plain_jpeg(data)
        if flaw := jpeg.flaw() if jpeg else "not a plain JPEG":
            # Pillow would fill in the lost pixels without a word. Stray bytes between segments do no harm.
            if re.search("premature end|bad huffman|instead of RST", flaw, re.IGNORECASE):
                raise BadImage(f"is damaged ({flaw})")
            decode(data)
    except NotAnImage as fault:
        return f"{path} {fault}" if claims_to_be_one else None
    except BadImage as fault:
        return f"{path} {fault}"
    except OSError as error:
        return f"{path} can't be read: {error.strerror}"
    return len(data), hashlib.sha256(data).digest()


def _inspected(root: Path, names: Iterator[str]) -> Iterator[tuple[str, tuple[int, bytes] | str | None]]:
    # Threads do: reading, decoding and hashing all let go of the interpreter's lock.
    with ThreadPoolExecutor(min(allowed_cores(), 32)) as threads:
        while chunk := list(islice(names, _CHUNK)):
            yield from zip(chunk, threads.map(_inspect, (root / name for name in chunk)), strict=True)


def _build(folder: Path, root: Path, alone: str | None) -> None:
    log.info("listing and checking the images in %s, once", root)
    groups: dict[str, int] = {}
    names, numbers, faults, others, digest = [], [], [], [], hashlib.sha256()
    for count, (name, outcome) in enumerate(_inspected(root, iter([alone]) if alone else _walk(root)), 1):
        if count % 100_000 == 0:
            log.info("%d files so far", count)
        if outcome is None:
            others.append(name)
        elif isinstance(outcome, str):
            faults.append(plain_name(outcome))
        else:
            group = plain_name(name.partition("/")[0]) if "/" in name else ""
            names.append(name)
            numbers.append((groups.setdefault(group, len(groups)), outcome[0]))
            digest.update(plain_name(name).encode() + b"\0" + outcome[1])
    if others:
        log.warning(
            "files in %s that are no images: %d, such as %s", root, len(others), plain_name(others[0])
        )
    write_ragged(folder / "names", (np.frombuffer(os.fsencode(name), np.uint8) for name in names), np.uint8)
    np.save(folder / "groups_and_sizes.npy", np.array(numbers).T)
    (folder / "summary.json").write_text(
        json.dumps({"faults": faults, "groups": list(groups), "digest": digest.hexdigest()})
    )
