"""Flips 5% of the labels of a slice of banking77, and counts those that `sweep --folds` puts first."""

import csv
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from common.files.tables import read_table


def flip_labels(source: Path, out: Path, seed: int = 0) -> tuple[int, set[str]]:
    """Gives a twentieth of the rows another class at random. Returns the number of rows, and those texts."""
    rows, chance = read_table(source, ["text"]).rows, random.Random(seed)
    classes, flipped = sorted({label for _, label in rows}), chance.sample(rows, round(len(rows) / 20))
    for row in flipped:
        row[1] = chance.choice([name for name in classes if name != row[1]])
    with out.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", "label"], *rows])
    return len(rows), {" ".join(text.split()) for text, _ in flipped}


def report(ranking: Path, count: int, flipped: set[str]) -> None:
    with ranking.open(newline="", encoding="utf-8") as file:
        ranked = list(csv.DictReader(file, delimiter="\t"))
    excluded = [row for row in ranked if not row["# id"].startswith("#")]
    for name, rows in {"the top tenth": ranked[: count // 10], "not behind a #": excluded}.items():
        found = len(flipped & {row["text"] for row in rows})
        print(f"{name}: {len(rows)} of {count} rows, with {found} of the {len(flipped)} flipped ones")


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        table, out = Path(scratch, "flipped.csv"), Path(scratch, "sweep")
        count, flipped = flip_labels(data / "text/tiny-banking10/train.csv", table)
        flags = ["--preset", "laptop", "--data", str(table), "--folds", "3", "--out", str(out)]
        subprocess.run([sys.executable, "-m", "common.cli", "sweep", "bert", *flags], check=True)
        report(out / "mislabelled.tsv", count, flipped)
