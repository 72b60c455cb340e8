"""Parallel text: a corpus's sets, read through once, with held-out pairs if it has no set to score.

sets     Which files make up each set.
pairs    A set's pairs, from files of any kind, and the names of languages.
markup   TMX, XLIFF, and WMT's XML and SGML.
"""

import hashlib
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.files import (
    Splits,
    Splitting,
    account,
    cached,
    count_shared,
    digest_files,
    digest_source,
    hold_out,
)
from common.formats.parallel.pairs import (
    Direction,
    Pair,
    PairReading,
    PairSet,
    is_bilingual,
    language_of,
    open_shards,
    pair_id,
    sentences_in,
)
from common.formats.parallel.sets import PACK_RECORD, PLAIN_TABLE, Packed, PackedSet, find_sets, packed_sets
from common.runtime import InputError, counted
from common.runtime.atomic import filled_whole
from common.runtime.runs import write_record

__all__ = [
    "Corpus",
    "Direction",
    "Pair",
    "PairReading",
    "PairSet",
    "find_sets",
    "is_bilingual",
    "language_of",
    "open_corpus",
    "packed_sets",
    "sentences_in",
    "write_packed",
]

# Each held-out pair is translated by beam search at every validation.
_MOST_HELD_OUT = 1000
# They are chosen among this many, so that memory does not grow with the corpus.
_CANDIDATES = 100_000


@dataclass(frozen=True)
class Corpus:
    """The sets of a run, each with its count and digest."""

    directions: list[Direction]
    train: list[PairSet]
    """In the order of the directions."""
    val: list[PairSet]
    test: list[PairSet]
    shared: dict[str, int]
    """For each scored set, how many of its pairs are also trained on."""
    characters: set[str]
    """Those of the training sets."""


def open_corpus(
    data: Path | None,
    directions: Sequence[Direction],
    options: PairReading,
    named: Mapping[str, Sequence[str]],
    cache_dir: Path | None,
    splitting: Splitting | None = None,
    plain_only: bool = False,
) -> Corpus:
    """Finds the sets as `find_sets` does, and reads them once, so that a fault shows before any long work.

    With `splitting`, pairs are held out of the training sets if there is nothing else to score.
    """
    found = find_sets(data, directions, options, named, plain_only)
    trained = [each for each in directions if any(pairs.direction == each for pairs in found["train"])]
    for source, target in (each for each in directions if each not in trained):
        if source not in (s for s, _ in trained) or target not in (t for _, t in trained):
            raise InputError(
                f"{data} has no train.{source} and train.{target}, and no table named train."
                f" Name other files with --train-files SOURCE TARGET.\n{PLAIN_TABLE}"
            )
        # Many corpora pair each language with English alone.
        account.note(f"{source} to {target} has no training pairs, and is left out", is_warning=True)

    ids, characters = {}, set[str]()
    for split, some in found.items():
        found[split] = []
        for pairs in (pairs for direction in trained for pairs in some if pairs.direction == direction):
            pairs, ids[pairs.name], its_characters = _surveyed(pairs, cache_dir)
            found[split].append(pairs)
            characters.update(its_characters * (split == "train"))
    train, val, test = found["train"], found["val"], found["test"]
    shared = {}
    for pairs in val + test:
        rivals = [ids[other.name] for other in train if other.direction == pairs.direction]
        shared[pairs.name] = count_shared(rivals, ids[pairs.name], pairs.name, "pairs")

    scored, tested = ({pairs.name: list(pairs.paths) for pairs in some} for some in (val, test))
    if splitting and Splits(data or Path(), val=scored, test=tested).holds_out(splitting):
        all_held = frozenset[bytes]()
        for direction in trained:
            own = [pairs for pairs in train if pairs.direction == direction]
            all_held |= (held := _chosen_ids([ids[pairs.name] for pairs in own], splitting))
            name = "holdout" + f".{'-'.join(direction)}" * (len(directions) > 1)
            val.append(_held_out(name, own, held, cache_dir))
        train = [replace(pairs, held_out=all_held) for pairs in train]
    return Corpus(trained, train, val, test, shared, characters)


def _surveyed(pairs: PairSet, cache_dir: Path | None) -> tuple[PairSet, NDArray[np.uint64], str]:
    """The set with its count and digest, its pairs' ids as a memory map, and its characters."""

    def build(folder: Path) -> None:
        digest, count, characters = hashlib.sha256(), 0, set[str]()
        with (folder / "ids").open("wb") as ids:
            for pair in counted(pairs, f"reading {pairs.name}", unit="pairs"):
                digest.update((text := "\n".join(pair) + "\n").encode())
                ids.write(pair_id(pair))
                # A tokenizer may see a letter and its accent apart, or joined.
                characters.update(text, unicodedata.normalize("NFC", text))
                count += 1
        if not count:
            raise InputError(f"{pairs.paths[0]} is empty")
        (folder / "summary.json").write_text(json.dumps([count, digest.hexdigest(), "".join(characters)]))

    first, options = pairs.paths[0], pairs.options
    content = digest_files(pairs.paths) if first.is_file() else open_shards(first).fingerprint
    # A table's name may say which column is which.
    reading = [first.name, pairs.direction, pairs.among_several, options.reading_key(), options.reference]
    folder = cached(cache_dir, "pairs", [digest_source(__name__), content, reading], build)
    count, digest, characters = json.loads((folder / "summary.json").read_bytes())
    files = ", ".join(path.name for path in pairs.paths)
    account.note(f"{pairs.name}: {count:,} pairs of {' to '.join(pairs.direction)}, from {files}")
    return replace(pairs, count=count, digest=digest), np.memmap(folder / "ids", "<u8", "r"), characters


def _chosen_ids(ids: list[NDArray[np.uint64]], options: Splitting) -> frozenset[bytes]:
    stride = 1 if options.asking_flag else -(-sum(map(len, ids)) // _CANDIDATES)
    candidates = np.unique(np.concatenate([some[::stride] for some in ids]))
    held = candidates[hold_out(candidates, options, most=_MOST_HELD_OUT, is_noted=False)]
    return frozenset(map(np.uint64.tobytes, held))


def _held_out(name: str, sets: list[PairSet], held: frozenset[bytes], cache_dir: Path | None) -> PairSet:
    """The pairs with these ids, each once, as a set of their own."""
    direction = sets[0].direction

    def build(folder: Path) -> None:
        stream = (pair for pairs in sets for pair in counted(pairs, f"splitting {pairs.name}", unit="pairs"))
        chosen = [pair[:2] for pair in stream if pair_id(pair) in held]
        lines = (json.dumps(dict(zip(direction, pair, strict=True))) for pair in dict.fromkeys(chosen))
        (folder / "holdout.jsonl").write_text("\n".join(lines))
        total = sum(pairs.count for pairs in sets)
        account.note(f"held out {len(chosen):,} of the {total:,} training pairs of {' to '.join(direction)}")

    files = [[pairs.digest, pairs.paths[0].name] for pairs in sets]
    key = [digest_source(__name__), files, direction, sorted(held)]
    file = cached(cache_dir, "holdout", key, build) / "holdout.jsonl"
    return _surveyed(PairSet(name, direction, (file,)), cache_dir)[0]


def write_packed(corpus: Corpus, out: Path) -> None:
    """Writes each set as tar shards of JSON pairs, with a record of the sets beside them."""
    from common.data import write_shards  # It needs torch, which a recipe's settings must load without.

    def samples(pairs: PairSet) -> Iterator[dict[str, bytes]]:
        source, target = pairs.direction
        for first, second, *further in counted(pairs, f"packing {pairs.name}", pairs.count, "pairs"):
            record = {source: first, target: second} | ({f"further {target}": further} if further else {})
            yield {"json": json.dumps(record, ensure_ascii=False).encode()}

    packed = []
    with filled_whole(out, last=PACK_RECORD) as folder:
        for split, some in {"train": corpus.train, "val": corpus.val, "test": corpus.test}.items():
            for pairs in some:
                write_shards(samples(pairs), folder / pairs.name, max_rows=200_000)
                name = pairs.name.rpartition(".")[0] if pairs.among_several else pairs.name
                packed.append(PackedSet(split, name, pairs.direction, pairs.name))
        write_record(folder / PACK_RECORD, asdict(Packed(packed)))
