"""Draws the README's picture: `python -m benchmarks.picture docs/same-run.svg`.

The mnist recipe's demo is trained on 1, 2 and 5 processes, once by a plain DDP script and once by samestep.
Both have the same seed, network, optimizer, schedule and global batch, which divides by all three sizes.
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from common.cli.options import read_command
from common.runtime.runs import METRICS, logged_entries
from common.training.optimizers import learning_rate, make_optimizer
from recipes.mnist.data import load
from recipes.mnist.model import Network

_BATCH, _STEPS = 60, 80
_FLAGS = ["--device", "cpu", "--global-batch", str(_BATCH), "--max-steps", str(_STEPS), "--log-every", "1"]
_LINES = {
    1: {"color": "#9ecae1", "linewidth": 5},
    2: {"color": "#e6550d", "linewidth": 2.2},
    5: {"color": "black", "linewidth": 0.8},
}
"""By the number of processes. Each line is thinner than the last, so that all show where they coincide."""

Losses = dict[int, list[float]]


def plain_ddp(output: Path) -> None:
    """One rank of the usual script. Each step has the same rows on any number of them."""
    dist.init_process_group("gloo")
    settings, ranks = read_command("recipes.mnist", _FLAGS), dist.get_world_size()
    rows = load(None, "train", settings)
    torch.manual_seed(settings.seed)
    model = nn.parallel.DistributedDataParallel(Network(8, 8, classes=10))
    optimizer, sampler = make_optimizer(model, settings), DistributedSampler[int](rows, seed=settings.seed)
    losses: list[float] = []
    for epoch in count():
        sampler.set_epoch(epoch)
        for images, labels in islice(
            DataLoader(rows, _BATCH // ranks, sampler=sampler), _STEPS - len(losses)
        ):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(settings, len(losses) + 1, _STEPS)
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(images), labels)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
            optimizer.step()
            dist.all_reduce(total := loss.detach())
            losses.append(total.item() / ranks)
        if len(losses) == _STEPS:
            break
    if dist.get_rank() == 0:
        output.write_text(json.dumps(losses))
    dist.destroy_process_group()


def theirs(processes: int, folder: Path) -> list[float]:
    output = folder / f"ddp-{processes}.json"
    torchrun = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    subprocess.run([sys.executable, "-m", *torchrun, "-m", "benchmarks.picture", output], check=True)
    return json.loads(output.read_text())


def ours(processes: int, folder: Path) -> list[float]:
    out = folder / f"samestep-{processes}"
    flags = [*_FLAGS, "--exact", "--micro-batches", "5", "--nproc", str(processes), "--out", str(out)]
    subprocess.run(
        [sys.executable, "-m", "common.cli", "train", "mnist", *flags], check=True, capture_output=True
    )
    return [entry["loss"] for entry in logged_entries(out / METRICS).values()]


def draw(panels: dict[str, Losses], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (name, losses) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for processes, values in losses.items():
            label = f"{processes} process{'es' * (processes > 1)}"
            axes.plot(range(1, _STEPS + 1), values, label=label, **_LINES[processes])
        gap = max(max(step) - min(step) for step in zip(*losses.values(), strict=True))
        print(title := f"{name}: the losses differ by {f'up to {gap:.2g}' if gap else '0'}")
        axes.set(title=title, xlabel="step", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("training loss")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "samestep"}):
        figure.savefig(path, metadata={"Date": None})


def main(path: Path) -> None:
    contenders = {"Plain DDP": theirs, "samestep --exact": ours}
    with tempfile.TemporaryDirectory() as folder:
        draw({name: {n: train(n, Path(folder)) for n in _LINES} for name, train in contenders.items()}, path)


if __name__ == "__main__":
    (plain_ddp if "RANK" in os.environ else main)(Path(sys.argv[1]))
