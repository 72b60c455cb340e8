"""Images inside Hugging Face's Parquet files or `hf:` sets, which are unpacked beside a plain table, once."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from common.files.cache import cached
from common.files.digest import file_stamps
from common.files.records import ParquetRecords
from common.files.source import digest_source
from common.files.splits import split_in
from common.runtime.errors import InputError
from common.runtime.waiting import counted

log = logging.getLogger(__name__)

_FILES_A_FOLDER = 1000


def parquet_files(data: Path) -> list[Path]:
    """Those with images inside, in `data` or else one folder down, as the hub's repositories have them."""
    paths = [data] if data.is_file() else [*data.glob("[!.]*.parquet")] or [*data.glob("[!.]*/[!.]*.parquet")]
    return [path for path in sorted(paths) if path.suffix == ".parquet" and _image_column(path)]


def unpacked(paths: list[Path], cache_dir: Path | None) -> Path:
    """A folder in the cache. Parquet is read a page at a time, which does not suit a shuffled order."""
    if len(variants := {path.parent.name for path in paths if not split_in(path.parent.name)}) > 1:
        raise InputError(
            f"{paths[0].parent.parent} has Parquet files in {sorted(variants)}; give one of them"
        )
    splits: dict[str, list[Path]] = {}
    for path in paths:
        splits.setdefault(split_in(path.name) or split_in(path.parent.name) or "other", []).append(path)
    if "train" in splits and "other" in splits:
        log.warning("%s is not named for a split, and not used", splits.pop("other")[0])

    def build(folder: Path) -> None:
        for split, files in splits.items():
            features = {}
            with suppress(LookupError, TypeError, ValueError):  # Other tools' files have no such note.
                features = json.loads(ParquetRecords(files[0]).schema.metadata[b"huggingface"])["info"][
                    "features"
                ]
            records = (record for _, record in chain.from_iterable(map(ParquetRecords, files)))
            _write(folder, split.replace("other", "train"), records, _image_column(files[0]) or "", features)

    return cached(cache_dir, "unpacked", [digest_source(__name__), file_stamps(paths)], build)


def write_split(folder: Path, split: str, rows: Any) -> None:
    """Of a `datasets.Dataset`."""
    features = rows.features.to_dict()
    column = next((name for name, kind in features.items() if _type_of(kind) == "Image"), None)
    if not column:
        raise InputError(f"none of the set's columns {list(features)} holds images")
    if not split_in(split):
        log.warning("the split %r is not used", split)
        return
    from datasets.table import embed_table_storage

    # A repository of loose files gives only their paths.
    batches = map(embed_table_storage, rows.with_format("arrow").iter(256))
    _write(folder, split, (record for batch in batches for record in batch.to_pylist()), column, features)


def _image_column(path: Path) -> str | None:
    columns = [field.name for field in ParquetRecords(path).schema if "binary" in str(field.type)]
    return next(
        (name for name in columns if re.search("image|img|jpe?g|png", name)), next(iter(columns), None)
    )


def _write(
    folder: Path, split: str, records: Iterable[dict[str, Any]], image: str, features: dict[str, Any]
) -> None:
    class_names = {column: _class_names(kind) for column, kind in features.items()}
    with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as table:
        for row, record in enumerate(counted(records, f"unpacking {split}", unit="images")):
            cell = record.pop(image, None)
            data, source = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
            # The number keeps equal names apart, and the ending has a damaged image named as one.
            name = f"{row}-{re.sub(r'[^A-Za-z0-9_-]', '_', Path(source or '').stem)[:80]}".rstrip("-")
            file = folder / split / str(row // _FILES_A_FOLDER) / f"{name}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data or b"")
            cells = {column: _named(value, class_names.get(column)) for column, value in record.items()}
            plain = {column: value for column, value in cells.items() if not isinstance(value, dict | bytes)}
            table.write(json.dumps(plain | {"file_name": str(file.relative_to(folder))}, default=str) + "\n")


def _type_of(kind: Any) -> str | None:
    return kind.get("_type") if isinstance(kind, dict) else None


def _class_names(kind: Any) -> list[str] | None:
    """Of a column of class numbers, or of lists of them."""
    kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
    names = kind["names"] if _type_of(kind) == "ClassLabel" else None
    # ImageNet keeps its numbers, since those are what a pretrained model's classes match.
    is_imagenet = names and len(names) == 1000 and names[0].startswith("tench")
    return [str(number) for number in range(1000)] if is_imagenet else names


def _named(value: Any, names: list[str] | None) -> Any:
    """A test set has -1 where it withholds a label."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if names is None or not isinstance(value, int):
        return value
    return names[value] if value in range(len(names)) else None
