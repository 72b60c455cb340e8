"""Starts real ranks and real commands for the tests, and reads what they leave."""

import importlib.util
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist

from common.files.digest import digest_file
from common.world import DistributedWorld, World, choose_device
from warm_start import COLD, PRELUDE

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node"]
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real data is not in ../shared/data")
needs_horovod = pytest.mark.skipif(
    not importlib.util.find_spec("horovod"), reason="launch/install_horovod.sh has not run"
)
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
CPU = World(torch.device("cpu"))
TOY = [sys.executable, "-m", "toy.train"]
EXACT = ["--exact", "--micro-batches", 4]
# conftest.py skips each where it has no such GPU.
needs_cuda, needs_a_real_gpu, needs_the_simulator = (
    pytest.mark.gpu(kind) for kind in ("any", "real", "simulated")
)
# With SAMESTEP_REHEARSE set, the tests for a GPU run on the CPU.
DEVICE = "cpu" if os.environ.get("SAMESTEP_REHEARSE") else "cuda"
on_the_device = [needs_cuda] if DEVICE == "cuda" else []
on_a_real_device = [needs_a_real_gpu] if DEVICE == "cuda" else []
_GIVEN_PATH = [
    Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
]

# Ranks are forked from a server that has done the slow imports, so that one starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch._inductor.config",
        "common.training.sharding",
        "pytest",
        "torchvision",
        "transformers.modeling_utils",
        "transformers.generation.utils",
        "sklearn.datasets",
        "common.cli.rank",
        *(
            f"recipes.{name}.train"
            for name in ["bert", "imagenet", "lm", "tacotron2", "tagging", "translation"]
        ),
    ]
)


def on_ranks(size, function, *arguments, seconds=180, on_gpus=False):
    """Each rank's `function(*arguments, world)`, from `size` processes joined by Gloo, or by NCCL."""
    with tempfile.TemporaryDirectory() as folder:
        pools = [ProcessPoolExecutor(1, _CONTEXT) for _ in range(size)]
        try:
            futures = [
                pool.submit(_as_rank, rank, size, folder, function, arguments, on_gpus)
                for rank, pool in enumerate(pools)
            ]
            return [future.result(timeout=seconds) for future in futures]
        finally:
            for pool in pools:
                for process in list(pool._processes.values()):
                    process.kill()
                pool.shutdown()


def _as_rank(rank, size, folder, function, arguments, on_gpus):
    multiprocessing.set_start_method("fork", force=True)
    shares_cards = on_gpus and size > torch.cuda.device_count()  # Only Gloo allows that.
    device = choose_device("cuda" if on_gpus else "cpu", 0 if shares_cards else rank)
    if size == 1:
        return function(*arguments, World(device))
    backend = "nccl" if on_gpus and not shares_cards else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    return function(*arguments, DistributedWorld(device, rank))


@cache
def can_unshare():
    return (
        bool(shutil.which("unshare"))
        and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0
    )


# Brings loopback up in a new namespace, where `ip` may not be installed, and then runs its arguments.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def without_network(*command):
    return (
        ["unshare", "--net", sys.executable, "-c", _LOOPBACK_UP, *command] if can_unshare() else list(command)
    )


def files_at(commit, paths, folder):
    """Puts those paths of an earlier commit into the folder."""
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip(f"this copy of the project lacks commit {commit}")
    archive.check_returncode()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def python_path(*folders):
    """These come first. What the tests themselves were given stays, since dependencies may lie there."""
    return os.pathsep.join(map(str, [*folders, *_GIVEN_PATH]))


def start(*command, gpu=False, cold=False, prelude="", env=None, **options):
    """Starts a command with the toy recipe importable, in a process group of its own.

    Its Python processes start warm (see warm_start), unless `cold`, and each first runs the code `prelude`.
    """
    if "horovod" in command:  # Its rendezvous server listens on every interface.
        command = without_network(*command)
    environment = os.environ | {
        "SAMESTEP_PYTHON": sys.executable,
        "PYTHONPATH": python_path(ROOT, ROOT / "tests"),
        PRELUDE: prelude,
    }
    environment |= ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}) | ({COLD: "1"} if cold else {}) | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **options)


def finish(process, status=0):
    """The output of a started command, which must exit with `status`."""
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def run(*command, status=0, **options):
    return finish(start(*command, **options), status)


def samestep(*arguments, **options):
    return run(sys.executable, "-P", "-m", "common.cli", *arguments, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def losses(run_folder):
    return [entry["loss"] for entry in lines(run_folder / "metrics.jsonl")]


def results(run_folder):
    return json.loads((run_folder / "results.json").read_text())


def weights_hash(run_folder, which="final"):
    return digest_file(run_folder / which / "model.safetensors")


def contents(folder):
    """Enough to show that nothing in a folder was touched."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def ranks_of(process):
    """The ranks among a started command's descendants, in order. Their workers inherit the variables."""

    def rank(member):
        with suppress(psutil.Error):
            if any(word.endswith(".train") for word in member.cmdline()[1:4]):
                variables = member.environ()
                # Accelerate gives a lone process no rank.
                alone = 0 if "ACCELERATE_DYNAMO_MODE" in variables else None
                return next((int(variables[n]) for n in ("RANK", "HOROVOD_RANK") if n in variables), alone)
        return None

    found = {}
    with suppress(psutil.Error):
        for member in psutil.Process(process.pid).children(recursive=True):
            if rank(member) is not None and rank(member.parent()) is None:
                found[rank(member)] = member
    return [found[number] for number in sorted(found)]


def wait_until_gone(processes):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(gone, processes)), seconds=30)


def wait_for_steps(process, folder, steps=3):
    trace = folder / "trace.jsonl"
    wait_until(
        lambda: process.poll() is not None or (trace.exists() and trace.read_text().count("\n") >= steps)
    )
    assert process.poll() is None, process.stdout.read()


def assert_saved_at_its_last_step(folder, output):
    step = lines(folder / "trace.jsonl")[-1]["step"]
    assert output.count(f"stopped after step {step} ") == 1, output
    assert "Traceback" not in output, output
    assert (folder / f"checkpoints/step-{step:08d}").exists()


def train_recipe(recipe, flags, world=None):
    """Trains in this process, or as a rank of `on_ranks`. Returns whether the run has finished."""
    from common.cli.options import training_settings
    from common.runtime.errors import Stopped
    from common.settings.recipes import package_of

    package = package_of(recipe)
    settings = training_settings(package, list(map(str, flags)))
    try:
        importlib.import_module(f"{package}.train").main(settings, world or CPU)
    except Stopped:
        return False
    return True


def exact_hash(recipe, flags, out):
    """Of the weights after two exact steps, which see every row of a small set."""
    train_recipe(recipe, [*flags, "--exact", "--micro-batches", 1, "--max-steps", 2, "--out", out])
    return weights_hash(out)


def run_command(recipe, flags, world=None, hardware=None):
    """Like `train_recipe`, but as the command does it: with the defaults of a `hardware` or a stored run."""
    from common.cli.options import read_command
    from common.cli.rank import Job, call
    from common.runtime.errors import Stopped
    from common.settings.recipes import package_of
    from common.training import hardware as machine

    package, flags = "toy" if recipe == "toy" else package_of(recipe), list(map(str, flags))
    job = Job(package, "train", "main", (), read_command(package, flags), [], flags)
    # No GPU is needed to describe one.
    with patch.object(machine, "describe", lambda _: hardware) if hardware else nullcontext():
        try:
            call(importlib.import_module(f"{package}.train").main, job, world or CPU)
        except Stopped:
            return False
    return True


@contextmanager
def serving(folder):
    """The address of a web server on loopback for the folder's files, and the paths it has been asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", asked
        finally:
            server.shutdown()
