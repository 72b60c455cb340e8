"""transformers' Trainer, as installed, and its rate with the start-up left out."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import transformers

from benchmarks.turns import Length
from common.settings import Settings

# Grouped batches fall in length through runs of 50, so only whole runs are a fair sample.
_GROUPED_STEPS = 50


def new_trainer(kind: str, model: Any, rows: list[Any], collate: Any, like: Settings, **options: Any) -> Any:
    """`kind` is "" or "Seq2Seq". The device and precision are those of `like`."""
    arguments = getattr(transformers, f"{kind}TrainingArguments")(
        tempfile.gettempdir(),  # Nothing is saved.
        use_cpu=like.device == "cpu",
        bf16=like.precision == "bf16",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = getattr(transformers, f"{kind}Trainer")(model, arguments, collate, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trainer_rate(trainer: Any, count: Callable[[Any], Any], length: Length) -> float:
    """What `count` finds in the labels, for each second."""
    grouped = trainer.args.train_sampling_strategy == "group_by_length"
    steps = length.steps + (-length.steps % _GROUPED_STEPS if grouped else 0)
    trainer.args.max_steps = length.warm_up + steps + 1
    seen, take_step = [], trainer.training_step

    def noted_step(model: Any, inputs: Any, *others: Any) -> Any:
        seen.append((time.perf_counter(), inputs["labels"]))
        return take_step(model, inputs, *others)

    trainer.training_step = noted_step
    trainer.train()
    times, labels = zip(*seen[length.warm_up :], strict=True)
    return sum(int(count(some)) for some in labels[:-1]) / (times[-1] - times[0])
