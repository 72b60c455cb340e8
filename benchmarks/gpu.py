"""The CUDA tests and the GPU benchmarks, on one GPU, within 10 minutes, with no network and no data.

It needs the project's dependencies, pytest, pytest-xdist, hypothesis and timm.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.turns import Length

SECONDS = {"tests": 190, "resnet": 130, "bert": 70, "translation": 80, "speech": 110}
"""After which a part is ended, so that the others still get their turn."""
_TESTS = [
    "tests/training/test_cuda.py",
    "tests/tacotron2/test_speech_model.py",
    "tests/bert/test_bert_packing.py",
    "tests/data/test_machine.py",
    "tests/imagenet/test_image_runs.py::test_on_the_gpu",
]


def measure(part: str, folder: Path, small: bool) -> None:
    # Imported late, so that the command that only waits for the parts takes no memory on the GPU.
    from benchmarks import bert, resnet, speech, stand_ins, translation
    from common.data.machine import auto_workers
    from common.training.hardware import configure
    from recipes.imagenet.config import PackConfig
    from recipes.imagenet.pack import pack

    def sized(real: Length) -> Length:
        return Length(1, 2, 1) if small else real

    configure(None, exact=False)  # For the peers too.
    warnings.filterwarnings("error", "--gpu-decode failed")  # The fallback's rate is not nvJPEG's.
    flags: list[object] = ["--device", "cpu" if small else "cuda", "--precision", "bf16"]
    if part == "resnet":
        photos = stand_ins.write_photos(folder / "photos", 24 if small else 1000)
        pack(PackConfig(data=photos, out=folder / "shards", max_size=400))
        workers = max(1, auto_workers(1))
        flags += ["--data", photos, "--micro-batches", 1, "--workers", workers, "--lr", 0.01, "--drop-last"]
        flags += ["--model", "resnet18", "--image-size", 32, "--global-batch", 8] * small
        sources: dict[str, list[object]] = {
            "from the folder": [],
            "from shards": ["--data", folder / "shards"],
            "from shards, --gpu-decode": ["--data", folder / "shards", "--gpu-decode"],
            "synthetic": ["--data", "synthetic"],
        }
        # Workers load two batches each ahead, which the warm-up must use up.
        resnet.race(flags, sources, sized(Length(2 * workers, 45, 1)))
    if part == "bert":
        tiny = {"hidden_size": 96, "num_hidden_layers": 1, "intermediate_size": 96}
        flags += ["--model", stand_ins.write_encoder(folder / "encoder", **tiny if small else {})]
        flags += ["--data", stand_ins.write_reviews(folder / "reviews.csv", 500 if small else 20_000)]
        bert.race(flags, ["", "--no-pack", "--varlen", "--group-by-length"], sized(Length(10, 50, 2)))
    if part == "translation":
        flags += ["--data", stand_ins.write_parallel(folder, 500 if small else 40_000)]
        flags += ["--preset", "laptop"] if small else ["--max-tokens", 8192, "--device-tokens", 16_384]
        translation.race(flags, sized(Length(5, 50, 2)))
    if part == "speech":
        flags += ["--data", stand_ins.write_speech(folder, 8 if small else 600), "--micro-batches", 1]
        flags += ["--preset", "laptop", "--global-batch", 2] * small
        # An epoch of warm-up meets every shape, for which graphs are then captured.
        speech.race(flags, ["", "--cuda-graphs"], sized(Length(9, 5, 1)))


def succeeds(part: str, rehearses: bool) -> bool:
    print(f"# {part}", flush=True)
    words = ["pytest", "-q", "--numprocesses", "auto", "--maxprocesses", "6", "--tb", "short", *_TESTS]
    if part != "tests":
        words = ["benchmarks.gpu", "--inside", part, *["--rehearse"] * rehearses]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        variables = {"HF_HUB_OFFLINE": "1", "SAMESTEP_CACHE": scratch, "TMPDIR": scratch}
        variables |= {"SAMESTEP_REHEARSE": "1"} if rehearses else {}
        if part != "tests":  # The Trainers would spread over every card that they see.
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        process = psutil.Popen([sys.executable, "-m", *words], env=os.environ | variables)
        try:
            process.wait(None if rehearses else SECONDS[part])
        except psutil.TimeoutExpired:
            print("out of time", flush=True)
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)  # Lets pytest print its failures.
            for member in psutil.wait_procs(family, 3)[1]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        print(f"exit status {process.wait()} after {time.monotonic() - began:.0f} s", flush=True)
    return not process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(SECONDS)}")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU at tiny sizes, to check the script"
    )
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.parts) - set(SECONDS):
        parser.error(f"there is no part {unknown.pop()!r}. The choices are: {', '.join(SECONDS)}.")
    if given.inside:
        measure(given.parts[0], Path(tempfile.gettempdir()), given.rehearse)
        sys.exit()
    naming = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    if (
        not given.rehearse
        and subprocess.run([sys.executable, "-c", naming], stderr=subprocess.DEVNULL).returncode
    ):
        parser.error("torch sees no GPU. --rehearse checks the script on the CPU.")
    outcomes = [succeeds(part, given.rehearse) for part in given.parts or SECONDS]
    sys.exit(not all(outcomes))
