"""Three small shards whose rows know their numbers, and ways to see what was read of them."""

import json
import random
import re
import shutil

import numpy as np

from common.data import write_shards

ROWS, ROWS_A_SHARD = 120, 50


def write_rows(folder, seed=0):
    """Another seed gives other bytes of the same sizes."""
    noise = np.random.default_rng(seed)
    samples = ({"cls": row, "bin": noise.bytes(1000 + 10 * row)} for row in range(ROWS))
    return write_shards(samples, folder, max_rows=ROWS_A_SHARD)


def without_checksums(folder, copy):
    """A copy with the index that release 0.1 wrote."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("index.crc32.npy"))
    listing = json.loads((copy / "index.json").read_text())
    del listing["checksums"]
    (copy / "index.json").write_text(json.dumps(listing))
    return copy


def noisy(sample):
    return sample["cls"], sample["bin"], random.random()


def everything(shards):
    shards.read_ahead(range(len(shards)))
    return [shards[row] for row in range(len(shards))]


def rows_asked_for(requests, folder):
    """The rows whose bytes these requests name, as often as they do."""
    spans, rows = np.load(folder / "index.npy"), []
    for request in requests:
        shard, first, last = map(int, re.search(r"shard-(\d+).*bytes=(\d+)-(\d+)", request, re.S).groups())
        is_inside = (np.arange(ROWS) // ROWS_A_SHARD == shard) & (spans[:, 1] > first) & (spans[:, 0] <= last)
        rows += np.flatnonzero(is_inside).tolist()
    return rows
