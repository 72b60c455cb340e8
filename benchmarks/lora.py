"""What a LoRA run of SmolLM2-135M in bf16 holds, saves and waits for. It downloads that model."""

import resource
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from common.core import checkpoints
from common.settings import Settings
from common.training import Objective, Task
from common.training.starting import TaskRun
from common.world import World, choose_device

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(_: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    settings = Settings(global_batch=1, max_steps=1, lora_rank=8, precision="bf16", cuda_graphs=False)
    objective = Objective(lambda model, rows: {"loss": model(rows, labels=rows).loss}, {"loss": len})
    task = Task(
        recipe="own", inputs={}, dataset=torch.arange(16).view(2, 8), objective=objective, export=print
    )
    began = time.process_time()
    run = TaskRun(model, task, settings, World(choose_device("auto")))
    print(f"setting up: {time.process_time() - began:.1f} core-seconds")
    run.progress.total = 1
    for step in run.steps():
        run.take(step)
    print(f"weights: {sum(each.nbytes for each in model.parameters()) / 1e6:.0f} MB")
    if run.device.type == "cuda":
        print(f"the GPU's peak: {torch.cuda.max_memory_allocated() / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        checkpoints.save(Path(folder), 1, checkpoints.copy_to_cpu(run.state_dict()), 1)
        size = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
        print(f"a checkpoint: {size / 1e6:.0f} MB, in {time.process_time() - began:.2f} core-seconds")
    print(f"the host's peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB")
