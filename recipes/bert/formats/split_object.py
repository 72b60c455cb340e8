"""One JSON object with a list of rows for each split, as CLINC150 has: {"train": [[text, label], ...]}."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from common.files.cache import cached
from common.files.digest import digest_files
from common.files.records import parsed_json
from common.files.source import digest_source
from common.files.splits import split_named
from common.files.text import encoding_key, leading_text, read_text
from common.runtime.errors import InputError

log = logging.getLogger(__name__)

_COLUMNS = {2: ("text", "label"), 3: ("text", "text_pair", "label")}


def is_split_object(path: Path) -> bool:
    """A split's list comes early in it, and unlike in JSON Lines, no line begins another object."""
    if not path.is_file() or not path.name.lower().endswith((".json", ".json.gz")):
        return False
    text = leading_text(path).lstrip()
    has_split = re.search(r'"\w*(train|val|dev|test)\w*"\s*:\s*\[\s*[\[{]', text, re.IGNORECASE)
    return text.startswith("{") and bool(has_split) and not re.search(r"\}\s*\n\s*\{", text)


def as_folder(path: Path, cache_dir: Path | None, encoding: str | None) -> Path:
    """A folder in the cache, with a JSON Lines file for each split."""

    def build(folder: Path) -> None:
        whole = parsed_json(read_text(path, encoding), path)
        lists = {name: rows for name, rows in whole.items() if isinstance(rows, list) and rows}
        splits = {name: rows for name, rows in lists.items() if split_named(name.lower())}
        if not splits:
            raise InputError(f"{path} has no list named train, val or test, but {', '.join(lists)}")
        if unused := [name for name in lists if name not in splits]:
            log.warning("%s: only train, val and test are used, and not %s", path, ", ".join(unused))
        for name, rows in splits.items():
            records = (_record(row, f"{path}, {name}, item {n}") for n, row in enumerate(rows, 1))
            (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))

    key = [digest_source(__name__), digest_files([path]), encoding_key(encoding)]
    return cached(cache_dir, "splits", key, build)


def _record(row: Any, place: str) -> dict[str, Any]:
    if isinstance(row, dict):
        return row
    if not isinstance(row, list) or len(row) not in _COLUMNS:
        raise InputError(f"{place}: expected [text, label], [text, text, label] or an object")
    return dict(zip(_COLUMNS[len(row)], row, strict=True))
