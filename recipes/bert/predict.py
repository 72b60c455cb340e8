"""`samestep eval` and `samestep predict`: a saved model on other data."""

from collections.abc import Iterator
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from common.files.lines import Lines
from common.runtime.errors import InputError
from common.runtime.waiting import counted
from common.training import report_scores, write_predictions
from common.world import World
from recipes.bert.config import EvalConfig, PredictConfig
from recipes.bert.data import known_targets, scored_readers
from recipes.bert.formats.examples import ExampleReader
from recipes.bert.formats.splits import Splits, explain_missing, find_splits, locate
from recipes.bert.model import Pretrained
from recipes.bert.schema import Schema
from recipes.bert.scoring import compute_logits, describe_predictions, score
from recipes.bert.tokens import Collator, TextDataset, Tokens, tokenise


def evaluate(folder: Path, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder` on one table, or on a folder's dev and test sets."""
    data, schema = locate(config.data, config.cache_dir, config.encoding), Schema.load(folder)
    splits = find_splits(data)
    if not data.is_dir():
        splits = Splits([], {"eval": splits.train}, {})
    if not (readers := scored_readers(splits, config, schema, config.encoding)):
        raise explain_missing(data, "labelled dev or test")

    pretrained, datasets = Pretrained(folder), {}
    for name, reader in readers.items():
        tokens = list(tokenise(pretrained.tokenizer, reader.texts(), schema.max_length, name))
        known, targets = known_targets(reader.examples, schema.labels, config)
        datasets[name] = TextDataset(
            list(compress(tokens, known)), targets, np.array(reader.examples.lines)[known]
        )
    model, collate = pretrained.classifier(schema.labels).to(world.device), Collator(pretrained.tokenizer)
    scores = {
        name: score(model, rows, schema.labels, collate, config, world) for name, rows in datasets.items()
    }
    world.on_main(lambda: report_scores(scores, config.out))


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Labels each row of a table, or each line of a .txt file, with the model saved in `folder`."""
    schema = Schema.load(folder)
    if config.input.name.lower().endswith((".txt", ".txt.gz")):
        read = partial(
            _of_lines, Lines(config.input, config.encoding), config.input, len(schema.columns.texts)
        )
    else:
        read = partial(
            _of_table, ExampleReader([config.input], config, schema.columns, encoding=config.encoding)
        )
    # A first reading finds any fault before the long work.
    if not len(numbers := np.fromiter((number for number, _ in read()), np.int64)):
        raise InputError(f"{config.input} has no lines")

    pretrained = Pretrained(folder)
    model, collate = pretrained.classifier(schema.labels).to(world.device), Collator(pretrained.tokenizer)

    def label(some: list[tuple[Tokens, int]]) -> list[dict[str, Any]]:
        tokens, lines = zip(*some, strict=True)
        dataset = TextDataset(list(tokens), np.zeros(len(some)), np.array(lines))
        return describe_predictions(
            compute_logits(model, dataset, collate, config, world), dataset, schema.labels
        )

    all_tokens = tokenise(
        pretrained.tokenizer, (texts for _, texts in read()), schema.max_length, config.input.name
    )
    write_predictions(config.output, zip(all_tokens, numbers, strict=True), len(numbers), label, world)


def _of_table(reader: ExampleReader) -> Iterator[tuple[int, list[str]]]:
    return ((line, texts) for _, line, texts, _ in reader.rows())


def _of_lines(lines: Lines, path: Path, sides: int) -> Iterator[tuple[int, list[str]]]:
    """Empty lines count too, so that the output lines up with the input."""
    for number, line in enumerate(counted(lines, f"reading {path.name}"), 1):
        texts = line.split("\t") if sides > 1 and line.strip() else [line] * sides
        if len(texts) != sides:
            raise InputError(f"{path}, line {number}: the model takes two texts with a tab between them")
        yield number, [text.strip() for text in texts]
