"""The usual script around transformers' Trainer, with the settings of bert's `laptop` preset for one epoch.

`python -m benchmarks.trainer_script SST-2 OUT SAMPLING SEED` saves a checkpoint and the model, and scores it.
"""

import csv
import json
import sys
import time
from pathlib import Path
from typing import Any

import transformers

from recipes.bert.config import laptop


class Clock(transformers.TrainerCallback):
    """Trainer's own `train_runtime` includes the checkpoint."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.began


def main(data: Path, out: Path, sampling: str, seed: int) -> None:
    preset = laptop()
    tokenizer = transformers.AutoTokenizer.from_pretrained(preset.model, local_files_only=True)

    def rows(name: str) -> Any:
        with (data / name).open(encoding="utf-8", newline="") as file:
            table = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        tokens = tokenizer([row["sentence"] for row in table], truncation=True, max_length=preset.max_length)
        return [
            {"input_ids": ids, "label": int(row["label"])}
            for ids, row in zip(tokens.input_ids, table, strict=True)
        ]

    transformers.set_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        preset.model, local_files_only=True
    )
    assert preset.global_batch and preset.warmup
    arguments = transformers.TrainingArguments(
        str(out),
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=preset.global_batch,
        learning_rate=preset.lr,
        warmup_steps=preset.warmup,
        weight_decay=preset.weight_decay,
        train_sampling_strategy=sampling,
        save_strategy="epoch",
        disable_tqdm=True,
        seed=seed,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows("train.tsv"),
        processing_class=tokenizer,
        callbacks=[clock := Clock()],
    )
    trainer.train()
    trainer.save_model()
    scored: Any = trainer.predict(rows("dev.tsv"))
    accuracy = float((scored.predictions.argmax(1) == scored.label_ids).mean())
    (out / "results.json").write_text(json.dumps({"seconds_for_steps": clock.seconds, "accuracy": accuracy}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
