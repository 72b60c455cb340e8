"""Target tokens a second, beside Seq2SeqTrainer: `python -m benchmarks.translation MULTI30K_FOLDER`.

The laptop preset's model on English to German, with label smoothing, on one thread. Trainer's steps have
as many pairs as ours have on average, and not its default of 8, which would only slow it.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.timed_run import timed_steps
from benchmarks.trainer import trainer_rate
from benchmarks.turns import compare
from common.cli.options import training_settings
from recipes.translation import data
from recipes.translation.model import new_translator

WARM_UP, STEPS, ROUNDS = 3, 50, 3
FLAGS = ["--preset", "laptop", "--data", sys.argv[1], "--src", "en", "--tgt", "de"]


def trainer(grouped: bool, seed: int) -> float:
    model = new_translator(tokenizer, sets.directions, config).model
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)

    def with_decoder_inputs(some: list[Any]) -> Any:
        batch = collate(some)  # With label smoothing, Trainer keeps the labels from the model.
        shifted = torch.nn.functional.pad(batch["labels"][:, :-1], (1, 0), value=tokenizer.eos_token_id)
        return {**batch, "decoder_input_ids": shifted.masked_fill(shifted == -100, tokenizer.pad_token_id)}

    options = {
        "per_device_train_batch_size": round(config.max_tokens / training.lengths.max(axis=1).mean()),
        "train_sampling_strategy": "group_by_length" if grouped else "random",
        "label_smoothing_factor": config.label_smoothing,
        "seed": seed,
    }
    return trainer_rate(
        "Seq2Seq", model, rows, with_decoder_inputs, lambda labels: (labels != -100).sum(), options
    )


def ours(seed: int) -> float:
    trained_on, seconds = timed_steps("translation", [*FLAGS, "--seed", str(seed)], WARM_UP, STEPS)
    return float(np.sum(training.lengths[trained_on, 1]) / seconds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    config: Any = training_settings("recipes.translation", FLAGS)
    sets = data.locate(config.data, None, config)
    summaries = {pairs: data.summarise(pairs, None) for pairs in sets.train}
    tokenizer = data.learnt_vocabulary(sets, summaries, config)
    training = data.tokenised(
        sets, summaries, tokenizer, new_translator(tokenizer, sets.directions, config).card, config
    )
    pairs = (training.dataset[row] for row in range(len(training.dataset)))
    rows = [{"input_ids": source.tolist(), "labels": target.tolist()} for source, target in pairs]
    contenders = {
        "Seq2SeqTrainer": partial(trainer, False),
        "Seq2SeqTrainer, grouped by length": partial(trainer, True),
    }
    compare({**contenders, "ours": ours}, ROUNDS, "target tokens a second")
