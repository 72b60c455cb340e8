"""`samestep eval` and `samestep predict`: a saved model on other data."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from common.files.lines import Lines
from common.files.results import Rows, after_columns
from common.runtime.errors import InputError
from common.runtime.waiting import counted
from common.training import report_scores, write_predictions
from common.training.classes import class_columns
from common.world import World
from recipes.bert.config import EvalConfig, PredictConfig
from recipes.bert.data import known_targets, scored_readers
from recipes.bert.formats.examples import ExampleReader
from recipes.bert.formats.splits import Splits, explain_missing, find_splits, locate
from recipes.bert.model import Pretrained
from recipes.bert.schema import Schema
from recipes.bert.scoring import compute_logits, describe_predictions, score
from recipes.bert.tokens import Collator, TextDataset, tokenise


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


def predictor(
    folder: Path, config: PredictConfig, world: World
) -> Callable[[Sequence[Any]], list[dict[str, Any]]]:
    """A function from texts, or from pairs of them, to their predictions."""
    schema, pretrained = Schema.load(folder), Pretrained(folder)
    labels, sides = schema.labels, len(schema.columns.texts)
    if labels.kind == "regression" and (config.top_k or config.probabilities):
        raise InputError("--top-k and --probabilities need classes, but this model gives a score")
    model, collate = pretrained.classifier(labels).to(world.device), Collator(pretrained.tokenizer)

    def label(inputs: Sequence[Any]) -> list[dict[str, Any]]:
        texts = [[each] if isinstance(each, str) else each for each in inputs]
        for each in texts:
            if not (
                isinstance(each, list | tuple) and [isinstance(text, str) for text in each] == [True] * sides
            ):
                raise InputError(f"the model takes {'pairs of ' * (sides > 1)}texts, and not {each!r:.80}")
        stripped = ([text.strip() for text in each] for each in texts)
        tokens = list(tokenise(pretrained.tokenizer, stripped, schema.max_length, "the input"))
        dataset = TextDataset(tokens, np.zeros(len(tokens)), np.zeros(len(tokens), np.int64))
        logits = compute_logits(model, dataset, collate, config, world)
        chances = logits.sigmoid() if labels.kind == "multi-label" else logits.softmax(1)
        rows = describe_predictions(logits, dataset, labels)
        for row, its_chances in zip(rows, chances.numpy(), strict=True):
            del row["line"]
            row |= class_columns(its_chances, labels.names, config)
        return rows

    return label


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Labels each row of a table, or each line of a .txt file, with the model saved in `folder`."""
    columns = Schema.load(folder).columns
    cells: Iterator[list[Any]]
    if config.input.name.lower().endswith((".txt", ".txt.gz")):
        read = partial(_of_lines, Lines(config.input, config.encoding), config.input, len(columns.texts))
        headings, cells = ["text", "pair"][: len(columns.texts)], iter(texts for _, texts in read())
    else:
        reader = ExampleReader([config.input], config, columns, encoding=config.encoding)
        read, (headings, cells) = partial(_of_table, reader), reader.whole_rows()
    # A first reading finds any fault before the long work.
    if not (count := sum(1 for _ in read())):
        raise InputError(f"{config.input} has no lines")
    label = predictor(folder, config, world)

    def labelled(some: list[tuple[int, list[str]]]) -> Rows:
        lines, texts = zip(*some, strict=True)
        rows = [{"line": line, **row} for line, row in zip(lines, label(texts), strict=True)]
        return after_columns(rows, headings, cells) if config.keep_columns else rows

    write_predictions(config.output, read(), count, labelled, world)


def _of_table(reader: ExampleReader) -> Iterator[tuple[int, list[str]]]:
    return ((line, texts) for _, line, texts, _ in reader.rows())


def _of_lines(lines: Lines, path: Path, sides: int) -> Iterator[tuple[int, list[str]]]:
    """Empty lines count too, so that the output lines up with the input."""
    for number, line in enumerate(counted(lines, f"reading {path.name}"), 1):
        texts = line.split("\t") if sides > 1 and line.strip() else [line] * sides
        if len(texts) != sides:
            raise InputError(f"{path}, line {number}: the model takes two texts with a tab between them")
        yield number, [text.strip() for text in texts]
