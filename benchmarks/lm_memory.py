"""The peak memory of preparing a corpus and training on it, at two sizes: Tiny Shakespeare, over and over."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from common.runtime.errors import Stopped


def measure(text: bytes, megabytes: int, flags: Sequence[object] = ()) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with (corpus := Path(folder, "corpus.txt")).open("wb") as file:
            file.writelines([text] * round(megabytes * 1e6 / len(text)))
        words = ["--data", corpus, "--cache-dir", folder, "--out", f"{folder}/run", "--device", "cpu", *flags]
        command = [sys.executable, "-m", "common.cli", "train", "lm", *map(str, words), "--stop-at", "20"]
        process = subprocess.Popen(command, stdout=sys.stderr)
        _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != Stopped.status:
        sys.exit(f"the run on {megabytes} MB ended with status {process.returncode}")
    took = f"{used.ru_maxrss / 1024:,.0f} MiB at most, {used.ru_utime + used.ru_stime:.0f} core-seconds"
    print(f"{megabytes:5} MB {' '.join(map(str, flags)):18}{took}", flush=True)


def main(data: Path) -> None:
    text = (data / "language/tinyshakespeare/input.txt").read_bytes()
    for megabytes in (100, 1000):
        measure(text, megabytes)
    for megabytes in (10, 100):
        measure(text, megabytes, ["--vocab-size", 8192])
