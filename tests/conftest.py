import gc
import logging
import os
import sys
from contextlib import suppress

import psutil
import pytest
from hypothesis import settings

import simulated_gpu
from warm_start import image

RELEASE = "45cd4ac"

image.prepare()
sys.dont_write_bytecode = False

# No test may reach the network.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["no_proxy"] = "127.0.0.1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"

# The tests may run inside a Slurm job, or with a wandb account at hand.

for name in [name for name in os.environ if name.startswith(("SLURM_", "WANDB_"))]:
    del os.environ[name]


settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu-tests", choices=["only", "none"], help="select the tests by their need of a GPU")


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    import torch

    gc.freeze()  # Each full collection would visit all that the tests have imported.
    if wanted := config.getoption("--gpu-tests"):
        items[:] = [item for item in items if bool(item.get_closest_marker("gpu")) == (wanted == "only")]
    found = "simulated" if simulated_gpu.is_running() else "real" if torch.cuda.is_available() else None
    for item in items:
        # Tests that share a module's fixture go to one worker, so that it is made once.
        scopes = {each[-1].scope for each in item._fixtureinfo.name2fixturedefs.values()}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        for (kind,) in (mark.args for mark in item.iter_markers("gpu")):
            if not found or kind not in ("any", found):
                item.add_marker(
                    pytest.mark.skip(reason=f"there is no {kind} GPU" if found else "there is no GPU")
                )


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SAMESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # librosa compiles into this for 25 s on first use, and numba's cache is not safe for two workers at once.
    os.environ["NUMBA_CACHE_DIR"] = str(image.CACHE / "numba" / os.environ.get("PYTEST_XDIST_WORKER", "gw0"))


@pytest.fixture(autouse=True)
def usual_torch():
    """In this process, an exact run leaves the deterministic kernels on, and a sharded one its group."""
    import torch

    yield
    torch.use_deterministic_algorithms(False)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def usual_logging():
    """A command that runs in this process leaves its messages turned on."""
    from common.runtime import logs

    yield
    logs._handler.to_stderr = False
    for logger in logging.root.manager.loggerDict.values():
        if logs._handler in getattr(logger, "handlers", ()):
            logger.removeHandler(logs._handler)
            logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a BERT that is small enough to train in a test."""
    from toy.encoder import write_encoder

    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def started():
    """Like support.start, but whatever a command leaves running is killed after the test."""
    from support import start

    processes = []

    def started(*command, **options):
        process = start(*command, **options)
        processes.append(psutil.Process(process.pid))
        return process

    yield started
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.fixture(scope="session")
def exact_run(tmp_path_factory):
    """The toy recipe's exact run, on one process and without a stop."""
    from support import EXACT, TOY, run

    out = tmp_path_factory.mktemp("exact")
    run(*TOY, *EXACT, "--max-steps", 25, "--out", out, "--launcher", "python")
    return out


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    """A folder with the packages of release 0.1."""
    from support import files_at

    return files_at(RELEASE, ["common", "recipes"], tmp_path_factory.mktemp("released"))
