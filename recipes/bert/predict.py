"""`samestep eval` and `samestep predict`: a saved model on other data."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.files.hub_data import on_disk
from common.files.lines import read_lines
from common.files.results import write_rows
from common.runtime.errors import InputError
from common.training import report_scores
from common.world import World
from recipes.bert.config import EvalConfig, PredictConfig
from recipes.bert.data import read_scored
from recipes.bert.formats.examples import Examples, read_examples
from recipes.bert.formats.splits import explain_missing, find_splits
from recipes.bert.model import Pretrained
from recipes.bert.schema import Schema
from recipes.bert.scoring import compute_logits, describe_predictions, score
from recipes.bert.tokens import Collator, TextDataset, tokenise

log = logging.getLogger(__name__)


def evaluate(folder: Path, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder` on one table, or on a folder's dev and test sets."""
    config = replace(config, data=on_disk(config.data, config.cache_dir))
    schema, splits = Schema.load(folder), find_splits(config.data)
    if config.data.is_dir():
        sets = read_scored(splits, config, schema, config.encoding)
    else:
        multi_label = schema.labels.kind == "multi-label"
        examples = read_examples(
            [config.data], config, schema.columns, multi_label=multi_label, encoding=config.encoding
        )
        sets = {"eval": examples}
    if not sets:
        raise explain_missing(config.data, "labelled dev or test")

    pretrained = Pretrained(folder)
    model = pretrained.classifier(schema.labels).to(world.device)
    collate = Collator(pretrained.tokenizer)
    scores = {}
    for name, examples in sets.items():
        dataset = _dataset(name, examples, schema.labels.encode(examples), pretrained, schema)
        scores[name] = score(model, dataset, schema.labels, collate, config, world)
    world.on_main(lambda: report_scores(scores, config.out))


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Labels each row of a table, or each line of a .txt file, with the model saved in `folder`."""
    schema = Schema.load(folder)
    if config.input.name.lower().endswith((".txt", ".txt.gz")):
        examples = _read_lines(config.input, schema, config.encoding)
    else:
        examples = read_examples([config.input], config, schema.columns, encoding=config.encoding)

    pretrained = Pretrained(folder)
    model = pretrained.classifier(schema.labels).to(world.device)
    collate = Collator(pretrained.tokenizer)
    dataset = _dataset(config.input.name, examples, np.zeros(len(examples.texts)), pretrained, schema)
    logits = compute_logits(model, dataset, collate, config, world)
    rows = describe_predictions(logits, dataset, schema.labels)
    world.on_main(lambda: write_rows(config.output, rows))
    log.info("wrote %d predictions to %s", len(rows), config.output)


def _dataset(
    name: str, examples: Examples, targets: NDArray[Any], pretrained: Pretrained, schema: Schema
) -> TextDataset:
    tokens = list(tokenise(pretrained.tokenizer, examples.texts, schema.max_length, name))
    return TextDataset(tokens, targets, np.array(examples.lines))


def _read_lines(path: Path, schema: Schema, encoding: str | None) -> Examples:
    """Empty lines count too, so that the output lines up with the input."""
    examples, sides = Examples(schema.columns), len(schema.columns.texts)
    for number, line in enumerate(read_lines(path, encoding), 1):
        texts = line.split("\t") if sides > 1 else [line]
        if len(texts) != sides:
            raise InputError(f"{path}, line {number}: the model takes two texts with a tab between them")
        examples.texts.append([text.strip() for text in texts])
        examples.lines.append(number)
    if not examples.texts:
        raise InputError(f"{path} has no lines")
    return examples
