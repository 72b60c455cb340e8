"""Finds the train, dev and test files in a folder, or holds rows out where there are none."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.data import Purpose, key
from common.data.order import keys
from common.files.tables import table_format
from common.runtime.errors import InputError

log = logging.getLogger(__name__)

Sets = dict[str, list[Path]]
"""Each set's shards, by the set's name."""

_ROLES = {"train": "train", "training": "train", "test": "test"} | dict.fromkeys(
    ("dev", "val", "valid", "validation"), "dev"
)


@dataclass(frozen=True)
class Splits:
    train: list[Path]
    dev: Sets
    test: Sets


def find_splits(data: Path) -> Splits:
    """A file on its own is the training data."""
    if not data.exists():
        raise InputError(f"--data {data} does not exist")
    if not data.is_dir():
        return Splits([data], {}, {})
    found: dict[str, Sets] = {"train": {}, "dev": {}, "test": {}}
    for path in _tables_in(data):
        name = re.sub(r"(-\d+-of-\d+[^.]*)?\.\w+(\.gz)?$", "", path.name.lower())
        roles = {_ROLES[word] for word in re.split(r"[\W_]+", name) if word in _ROLES}
        if len(roles) == 1:
            shards = found[roles.pop()].setdefault(name, [])
            if shards and "-of-" not in path.name:
                raise InputError(f"{data} has both {shards[0].name} and {path.name}; keep one")
            shards.append(path)
    train, dev, test = map(_plainly_named, found.values())
    if len(train) > 1:
        raise InputError(f"{data} has several training sets ({', '.join(train)}); keep one, or name it train")
    return Splits(next(iter(train.values()), []), dev, test)


def explain_missing(data: Path, wanted: str) -> InputError:
    if tables := _tables_in(data):
        return InputError(
            f"{data} has no {wanted} file among {', '.join(path.name for path in tables[:8])}."
            f" To use one file, name it: --data {tables[0]}"
        )
    folders = ", ".join(sorted(path.name for path in data.glob("[!.]*") if path.is_dir())[:12])
    return InputError(
        f"{data} has no .csv, .tsv, .jsonl or .parquet file" + (folders and f". Its folders: {folders}")
    )


def _tables_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.~]*") if table_format(path) and path.is_file())


def _plainly_named(sets: Sets) -> Sets:
    """Beside dev.tsv, a file such as MRPC's dev_ids.tsv is something else."""
    plain = {name: shards for name, shards in sets.items() if name in _ROLES}
    if plain and (others := [shards[0].name for name, shards in sets.items() if name not in plain]):
        log.info("not using %s", ", ".join(others))
    return plain or sets


def hold_out(targets: NDArray[np.number], share: float, seed: int) -> NDArray[np.bool_]:
    """Marks evenly spaced rows of the data sorted by label, which stratifies any kind of label."""
    chance = keys(key(seed, Purpose.SPLIT), np.arange(len(targets)))
    order = np.lexsort([chance, *targets.reshape(len(targets), -1).T])
    if targets.dtype.kind == "i":
        # A class's only row is of more use in training.
        order = order[np.bincount(targets.astype(np.int64))[targets[order].astype(np.int64)] > 1]
    count = min(max(1, round(share * len(targets))), len(order) // 2)
    if not count:
        raise InputError(f"{len(targets)} rows are too few to hold some out; add rows, or a dev file")
    held = np.zeros(len(targets), dtype=bool)
    held[order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]] = True
    return held
