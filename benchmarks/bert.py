"""Rows a second, beside Trainer: `python -m benchmarks.bert SST-2_FOLDER`.

MiniLM-L6 in steps of 32 rows, on one thread. Trainer pads each batch to its longest row.
"""

import sys
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.timed_run import timed_steps
from benchmarks.trainer import trainer_rate
from benchmarks.turns import compare
from common.cli.options import training_settings
from recipes.bert.data import load_corpus
from recipes.bert.model import Pretrained

WARM_UP, STEPS, ROUNDS = 3, 25, 3
FLAGS = ["--preset", "laptop", "--data", sys.argv[1]]


def trainer(sampling: str, seed: int) -> float:
    options = {
        "per_device_train_batch_size": config.global_batch,
        "train_sampling_strategy": sampling,
        "seed": seed,
    }
    collate = transformers.DataCollatorWithPadding(pretrained.tokenizer)
    return trainer_rate("", pretrained.classifier(corpus.schema.labels), rows, collate, len, options)


def ours(flags: list[str], seed: int) -> float:
    trained_on, seconds = timed_steps("bert", [*FLAGS, *flags, "--seed", str(seed)], WARM_UP, STEPS)
    return len(trained_on) / seconds


if __name__ == "__main__":
    torch.set_num_threads(1)
    config: Any = training_settings("recipes.bert", FLAGS)
    pretrained = Pretrained(config.model)
    corpus = load_corpus(config, pretrained.tokenizer, config.max_length)
    every_row = (corpus.train[row] for row in range(len(corpus.train)))
    rows = [{"input_ids": tokens[:, 0].tolist(), "label": int(label)} for tokens, label in every_row]
    contenders = {
        "Trainer": partial(trainer, "random"),
        "Trainer, grouped by length": partial(trainer, "group_by_length"),
        "ours, --pack": partial(ours, ["--pack"]),
        "ours, --group-by-length": partial(ours, ["--group-by-length"]),
    }
    compare(contenders, ROUNDS, "rows a second")
