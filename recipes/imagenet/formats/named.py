"""Data that `--data` names, or that stands in without it, as a folder."""

from functools import partial
from pathlib import Path

from torchvision import datasets

from common.data import build_once
from common.data.store.address import is_address
from common.files.cache import cached
from common.files.downloads import downloaded
from common.files.hub_data import on_disk
from common.files.source import digest_source
from common.files.tables import table_format
from common.runtime.errors import InputError, suggest
from common.runtime.waiting import counted
from recipes.imagenet.demo import demo_folder
from recipes.imagenet.formats import embedded


def folder_for(data: Path | None, cache_dir: Path | None) -> Path:
    """The folder or table that `--data` stands for. A named data set is downloaded on first use."""
    if data is None:
        return demo_folder(cache_dir)
    data = on_disk(data, cache_dir, embedded.write_split, "images")
    if is_address(data) or data.is_dir() or (data.is_file() and table_format(data)):
        return data
    if data.exists():
        raise InputError(f"--data takes a folder or a table, and {data} is neither. Unpack an archive first.")
    fetchers = {"cifar10": _cifar10, "imagenette": _imagenette}
    if not (fetch := fetchers.get(str(data))):
        choices = [*fetchers, "synthetic"]
        raise InputError(f"{data} is neither a folder nor a named data set. {suggest(str(data), choices)}")
    return fetch(cache_dir)


def _imagenette(cache_dir: Path | None) -> Path:
    def load(root: Path) -> Path:
        # The downloader takes any folder for a whole one, so it unpacks where a kill leaves nothing.
        def fetch(empty: Path) -> None:
            datasets.Imagenette(empty, size="320px", download=True)
            for entry in (empty / "imagenette2-320").iterdir():
                entry.rename(empty / entry.name)

        return build_once(root / "imagenette2-320", fetch)

    address = datasets.Imagenette._ARCHIVES["320px"][0]
    return downloaded(cache_dir, "imagenette", load, f"{address}, and unpack it")


def _cifar10(cache_dir: Path | None) -> Path:
    def write_pngs(folder: Path) -> None:
        for split in ("train", "test"):
            pictures = downloaded(
                cache_dir,
                "cifar10",
                partial(datasets.CIFAR10, train=split == "train", download=True),
                f"{datasets.CIFAR10.url}, and put it",
            )
            for name in pictures.classes:
                (folder / split / name).mkdir(parents=True)
            for row, (image, label) in enumerate(
                counted(pictures, f"unpacking {split}", len(pictures), "images")
            ):
                image.save(folder / split / pictures.classes[label] / f"{row:05d}.png")

    return cached(cache_dir, "cifar10", [datasets.CIFAR10.tgz_md5, digest_source(__name__)], write_pngs)
