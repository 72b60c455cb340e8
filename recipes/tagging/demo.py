"""A demo set: short notes of travel, generated from model-written, model-labelled patterns.

It shows that training works, and is no benchmark. The dev set's places and firms never occur in training.
"""

from itertools import product
from pathlib import Path

from common.files.atomic import write_json_lines
from common.files.cache import cached
from common.files.source import digest_source

_PATTERNS = [
    "We flew to PLACE with FIRM last week .",
    "FIRM has a new office in PLACE .",
    "Is PLACE on the way ? FIRM sells tickets .",
    "The train from PLACE was late , so I missed my FIRM flight .",
    "My sister left FIRM and moved to PLACE .",
    "PLACE was lovely , but FIRM lost our bags .",
]
_PLACES = (
    "Oslo,New York,Lima,Cape Town,Kyoto,San Diego,Nairobi,Buenos Aires,Vienna,Hong Kong,Cairo,Los Angeles"
)
_FIRMS = "Lufthansa,Air Canada,Qantas,British Airways,Ryanair,Delta,Emirates,Singapore Airlines,Finnair"


def demo_folder(cache_dir: Path | None) -> Path:
    return cached(cache_dir, "tagging-demo", digest_source(__name__), _write)


def _write(folder: Path) -> None:
    for split, part in {"train": slice(-3), "dev": slice(-3, None)}.items():
        rows = []
        for pattern, place, firm in product(_PATTERNS, _PLACES.split(",")[part], _FIRMS.split(",")[part]):
            words, tags = list[str](), list[str]()
            for slot in pattern.split():
                name = {"PLACE": place, "FIRM": firm}.get(slot, "").split()
                words += name or [slot]
                tags += [f"B-{slot}", *[f"I-{slot}"] * (len(name) - 1)] if name else ["O"]
            rows.append({"tokens": words, "tags": tags})
        write_json_lines(folder / f"{split}.jsonl", rows)
