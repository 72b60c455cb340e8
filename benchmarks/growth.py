"""How preparation and memory grow with the data.

Multi30k's pairs are repeated up to each size. `samestep prepare` builds the caches, and a run takes 5 steps.
Memory is the peak of the process's own, without the mapped caches, which the system may drop at any time.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from common.files.lines import read_lines


def measured(*arguments: str | Path) -> str:
    seconds, peak = 0.0, 0
    process = psutil.Popen([sys.executable, "-m", "common.cli", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, (memory := process.memory_info()).rss - memory.shared)
            seconds = sum(process.cpu_times()[:2])
        time.sleep(0.02)
    if process.returncode not in (0, 75):
        sys.exit(process.returncode)
    return f"{seconds:.0f} core-seconds and {peak / 1e6:.0f} MB"


def main(data: Path) -> None:
    for pairs in (100_000, 500_000, 5_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            for language in ("en", "de"):
                lines = cycle(read_lines(data / f"translation/multi30k/train.{language}.gz"))
                with Path(scratch, f"train.{language}").open("w", encoding="utf-8") as file:
                    file.writelines(f"{line}\n" for line in islice(lines, pairs))
            flags = ["translation", "--preset", "laptop", "--data", scratch, "--src", "en", "--tgt", "de"]
            flags += ["--cache-dir", f"{scratch}/cache", "--out", f"{scratch}/run", "--max-steps", "99"]
            preparing, training = measured("prepare", *flags), measured("train", *flags, "--stop-at", "5")
        print(f"{pairs:>9,} pairs: preparing {preparing}; starting and 5 steps {training}", flush=True)
