"""`--profile`: a torch.profiler trace of a few steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

log = logging.getLogger(__name__)

FILE = "profile.json"
_SKIPPED_STEPS, _TRACED_STEPS = 6, 3


@contextmanager
def profiled(folder: Path, steps_left: int, device: torch.device) -> Iterator[Callable[[], None]]:
    """Around the loop. Gives the function to call after each step."""
    written = False

    def write(profile: torch.profiler.profile) -> None:
        nonlocal written
        profile.export_chrome_trace(str(folder / FILE))
        written = True
        log.info("%s has a trace of rank 0. Open it in Perfetto or chrome://tracing.", folder / FILE)

    # The first steps start workers and search for kernels. The profiler warms up in the last of them.
    skipped = min(_SKIPPED_STEPS, max(0, steps_left - _TRACED_STEPS))
    warmup = min(1, skipped)
    schedule = torch.profiler.schedule(wait=skipped - warmup, warmup=warmup, active=_TRACED_STEPS, repeat=1)
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU]
    with torch.profiler.profile(activities=activities, schedule=schedule, on_trace_ready=write) as profile:
        yield profile.step
    if not written:
        log.warning("--profile wrote no trace, since the run ended within %d steps", skipped)
