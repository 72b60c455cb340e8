"""`--data hf:OWNER/NAME[:CONFIG]`: a public text set, through the `datasets` library."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

from common.data import build_once
from common.files.digest import digest_value
from common.files.downloads import downloaded
from common.runtime.errors import InputError


def on_disk(data: Path, cache_dir: Path | None) -> Path:
    """A named set as a folder with a JSON Lines file for each split. Any other path stays as it is."""
    named = re.fullmatch("hf:([^:]+)(?::([^:]+))?", str(data))
    if not named or data.exists():
        return data
    label = "-".join(re.findall(r"\w+", str(data))[-4:]) + "-" + digest_value(str(data))[:8]
    by_hand = "it with `samestep prepare` and the same --data, and copy the folder `splits` that this makes"
    write = partial(_write_splits, named[1], named[2])
    return downloaded(cache_dir, label, lambda root: build_once(root / "splits", write), by_hand)


def _write_splits(name: str, config: str | None, folder: Path) -> None:
    try:
        from datasets import ClassLabel, exceptions, load_dataset
    except ImportError:
        raise InputError(f"hf:{name} needs the datasets library: pip install 'datasets>=4'") from None
    try:
        splits = load_dataset(name, config, cache_dir=str(folder / "raw"))
    except (ValueError, exceptions.DatasetsError) as error:
        raise InputError(f"can't load hf:{name}: {error}\nThe form is hf:OWNER/NAME[:CONFIG].") from None
    for split, rows in splits.items():
        labels = [column for column, kind in rows.features.items() if isinstance(kind, ClassLabel)]
        with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for row in rows:
                unlabelled = {column: None for column in labels if row[column] == -1}
                file.write(json.dumps(row | unlabelled, ensure_ascii=False, default=str) + "\n")
    shutil.rmtree(folder / "raw", ignore_errors=True)
