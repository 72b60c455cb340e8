"""Tests and measures samestep on this machine's GPUs, with no network and no data, and ends with one table.

Beside the project's dependencies it needs pytest, pytest-xdist and hypothesis, which may lie on PYTHONPATH.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil

ROOT = Path(__file__).parent.parent
TESTS = {
    "tests": [
        "tests/training/test_cuda.py",
        "tests/training/test_lora.py::test_on_a_gpu_the_merged_model_is_made_on_the_host",
        "tests/bert/test_bert_packing.py",
        "tests/data/test_machine.py::test_batches_arrive_on_the_device_and_only_those_handed_out_count",
        "tests/imagenet/test_image_runs.py::test_on_the_gpu",
        "tests/tacotron2/test_speech_model.py",
        "tests/tacotron2/test_durations.py",
    ],
    "own-loops": ["tests/core/test_run.py", "tests/core/test_audit.py", "-m", "gpu"],
    "adapters": ["tests/adapters/test_adapters.py", "-m", "gpu"],
    "graph-tests": ["tests/gpu/test_graphs.py", "tests/gpu/test_plain_machines.py"],
    "recipes": ["tests/gpu/test_recipes_on_gpus.py"],
    "lm-tests": ["tests/lm/test_lm_runs.py", "-m", "gpu"],
    "launchers": ["tests/training/test_cuda_launchers.py"],
    "nvjpeg": ["tests/imagenet/test_image_decoding.py", "-k", "on_the_device"],
    "shard-tests": ["tests/sharding/test_cuda_sharding.py"],
    "inductor": ["tests/training/test_cuda_inductor.py"],
}
_ON_ONE_CARD = ("resnet", "bert", "translation", "speech", "lm", "quick", "compile")
_ON_ALL_CARDS = ("graphs", "exact", "scaling", "shard")
PARTS = (*TESTS, *_ON_ONE_CARD, *_ON_ALL_CARDS)

_MODULES = """accelerate babel hypothesis matplotlib msgspec num2words peft pytest sacrebleu simplejpeg
    soundfile soxr timm tomli_w torchvision transformers webencodings xdist"""
_FIGURES = "figures.jsonl"


class Row(NamedTuple):
    part: str
    what: str
    result: str
    ratio: str = ""
    target: str = ""


def command_of(part: str, scratch: Path, rehearses: bool) -> list[str]:
    if part not in TESTS:
        return ["benchmarks.gpu_speeds", part, str(scratch / _FIGURES), *["--rehearse"] * rehearses]
    words = [
        "pytest",
        "-q",
        "--numprocesses=auto",
        "--maxprocesses=6",
        "--tb=short",
        "-p",
        "no:cacheprovider",
    ]
    return [*words, f"--junit-xml={scratch / 'tests.xml'}", *TESTS[part]]


def run_part(part: str, rehearses: bool, minutes: float) -> tuple[bool, list[Row]]:
    """In a process of its own, so that a crash or a hang costs only this part."""
    print(f"# {part}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        # The tests change their working folder, so the search path must not depend on it.
        given = [
            Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        variables = {"HF_HUB_OFFLINE": "1", "SAMESTEP_CACHE": scratch, "TMPDIR": scratch}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, *given]))
        if rehearses:
            variables |= {"SAMESTEP_REHEARSE": "1", "CUDA_VISIBLE_DEVICES": ""}
        elif part in _ON_ONE_CARD:  # The Trainers would spread over every card that they see.
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        words = [sys.executable, "-m", *command_of(part, Path(scratch), rehearses)]
        status = wait_for(psutil.Popen(words, env=os.environ | variables, cwd=ROOT), minutes)
        outcome = (
            "passed" if status == 0 else "OUT OF TIME" if status is None else f"FAILED with status {status}"
        )
        summary = Row(part, count_tests(Path(scratch)), f"{outcome}, in {time.monotonic() - began:.0f} s")
        figures = Path(scratch) / _FIGURES
        lines = figures.read_text().splitlines() if figures.exists() else []
    return status == 0, [summary, *(Row(part, *json.loads(line)) for line in lines)]


def wait_for(process: psutil.Popen, minutes: float) -> int | None:
    """The exit status, or None if the process had to be ended."""
    try:
        return process.wait(60 * minutes)
    except psutil.TimeoutExpired:
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGINT)  # Lets pytest print its failures.
        for member in psutil.wait_procs(family, 5)[1]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        return None


def count_tests(scratch: Path) -> str:
    if not (scratch / "tests.xml").exists():
        return ""
    counts = ElementTree.parse(scratch / "tests.xml").getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    return f"{int(counts['tests']) - failed - skipped} tests passed, {failed} failed, {skipped} skipped"


def as_table(rows: list[Row]) -> str:
    """In Markdown, and aligned for a terminal."""
    table = [Row(*(name.capitalize() for name in Row._fields)), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, Row(*("-" * width for width in widths)))
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in table)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU at tiny sizes, to check the script"
    )
    parser.add_argument("--minutes", type=float, default=20, help="end a part after this long (default: 20)")
    parser.add_argument("--data", type=Path, help="the real data for `quick` (default: the recipes' demos)")
    given = parser.parse_args()
    if given.data:
        os.environ["SAMESTEP_BENCHMARK_DATA"] = str(given.data.absolute())
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}. The choices are: {', '.join(PARTS)}.")
    if missing := [name for name in _MODULES.split() if not importlib.util.find_spec(name)]:
        parser.error(
            f"these modules are missing: {', '.join(missing)}. Install them, or put them on PYTHONPATH."
        )
    # In a process of its own, so that this one takes no memory on the GPU.
    describing = [
        sys.executable,
        "-m",
        "benchmarks.gpu_speeds",
        "machine",
        "-",
        *["--rehearse"] * given.rehearse,
    ]
    machine = subprocess.run(describing, stdout=subprocess.PIPE, text=True)
    if machine.returncode:
        parser.error("there is no GPU to run on. --rehearse checks the script on the CPU.")
    print(machine.stdout, end="", flush=True)
    outcomes = [run_part(part, given.rehearse, given.minutes) for part in given.parts or PARTS]
    print(f"\n{machine.stdout}\n{as_table([row for _, rows in outcomes for row in rows])}")
    return 0 if all(passed for passed, _ in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
