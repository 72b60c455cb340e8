"""Times transformers' Trainer, as installed, with its start-up left out."""

import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import transformers

_WARM_UP = 3
# Grouped batches fall in length through runs of 50, so only a whole run is a fair sample.
_GROUPED_STEPS, _RANDOM_STEPS = 50, 15


def trainer_rate(
    kind: str,
    model: Any,
    rows: list[Any],
    collate: Any,
    count: Callable[[Any], Any],
    options: Mapping[str, Any],
) -> float:
    """What `count` finds in the labels, for each second. `kind` is "" or "Seq2Seq"."""
    steps = _GROUPED_STEPS if options.get("train_sampling_strategy") == "group_by_length" else _RANDOM_STEPS
    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(transformers, f"{kind}TrainingArguments")(
            folder,
            max_steps=_WARM_UP + steps + 1,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        trainer = getattr(transformers, f"{kind}Trainer")(model, arguments, collate, rows)
        trainer.remove_callback(transformers.PrinterCallback)
        seen, take_step = [], trainer.training_step

        def noted_step(model: Any, inputs: Any, *others: Any) -> Any:
            seen.append((time.perf_counter(), int(count(inputs["labels"]))))
            return take_step(model, inputs, *others)

        trainer.training_step = noted_step
        trainer.train()
    times, counts = zip(*seen[_WARM_UP:], strict=True)
    return sum(counts[:-1]) / (times[-1] - times[0])
