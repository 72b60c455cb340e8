"""Texts labelled a second, beside transformers' pipeline at each batch size. Loading is not timed."""

import csv
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from benchmarks.bert import flags_for
from benchmarks.timed_run import settings_of
from benchmarks.turns import compare
from common.serving import load
from common.world import join
from recipes.bert.train import main as train

_BATCHES = (1, 2, 4, 8, 16, 32, 64)


def race(run: Path, texts: list[str]) -> None:
    pipeline = transformers.pipeline("text-classification", str(run / "final"), device="cpu", truncation=True)
    labels = {}

    def rate(label: Callable[[list[str]], Any], key: str, _: int) -> float:
        began = time.perf_counter()
        labels[key] = [row[key] for row in label(texts)]
        return len(texts) / (time.perf_counter() - began)

    theirs = {
        f"pipeline, batch {n}": partial(rate, partial(pipeline, batch_size=n), "label") for n in _BATCHES
    }
    rates = compare(theirs, 1, "texts a second")
    best = max(rates, key=rates.__getitem__)
    ours = {
        "ours --no-pack": partial(rate, load(run, device="cpu", pack=False), "prediction"),
        "ours": partial(rate, load(run, device="cpu"), "prediction"),
    }
    compare({best: theirs[best], **ours}, 5, "texts a second")
    same = sum(a == b for a, b in zip(*labels.values(), strict=True))
    print(f"the labels agree on {same} of {len(texts)}")


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        train(settings_of("bert", [*flags_for(data), "--max-steps", 20, "--out", out]), join("cpu"))
        with (data / "text/glue/SST-2/dev.tsv").open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            race(Path(out), [row["sentence"] for row in rows])
