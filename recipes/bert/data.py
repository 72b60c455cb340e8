"""Reads and tokenises a run's data once, into a memory-mapped cache."""

import json
import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from common.data import Purpose, key
from common.data.order import keys
from common.files.cache import cached
from common.files.digest import digest_files
from common.files.hub_data import on_disk
from common.files.ragged import Ragged, write_ragged
from common.files.source import digest_source
from common.files.text import encoding_key
from common.runtime.errors import InputError
from recipes.bert.config import Config, LabelOptions
from recipes.bert.demo import demo_folder
from recipes.bert.formats.examples import Examples, read_examples
from recipes.bert.formats.splits import Splits, explain_missing, find_splits
from recipes.bert.labels import learn_labels
from recipes.bert.schema import Schema
from recipes.bert.tokens import TextDataset, digest_tokenizer, tokenise

log = logging.getLogger(__name__)

_HELD_OUT = "holdout"
_USUAL_METRICS = {"classification": "accuracy", "multi-label": "f1", "regression": "pearson"}


@dataclass(frozen=True)
class Corpus:
    """A run's tokenised sets."""

    schema: Schema
    train: TextDataset
    scored: dict[str, TextDataset]
    """The labelled dev sets, and then the labelled test sets."""
    validation: str | None
    """The set that may choose a checkpoint. It is never a test set."""
    digests: dict[str, str]
    texts: Ragged
    """Of the training rows, as JSON."""

    def describe(self, row: int) -> list[Any]:
        """A training row's line, label and texts, for `samestep rows`."""
        label = self.schema.labels.decode(self.train.targets[row])
        return [f"line {self.train.lines[row]}", label, *json.loads(self.texts[row].tobytes())]


def load_corpus(config: Config, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Corpus:
    """Finds, reads and tokenises the data. Every rank calls this, and one of them builds the cache."""
    data = on_disk(config.data, config.cache_dir) if config.data else demo_folder(config.cache_dir)
    splits = find_splits(data)
    if not splits.train:
        raise explain_missing(data, "train")
    if config.holdout and splits.dev:
        raise InputError(f"--holdout is for data without a dev set, but {data} has {next(iter(splits.dev))}")
    sets = {"train": splits.train, **splits.dev, **splits.test}
    digests = {f"the {name} data": digest_files(shards) for name, shards in sets.items()}

    options = [field.name for field in fields(LabelOptions)] + ["task", "holdout", "split_seed"]
    cache_key = [
        digests,
        [getattr(config, name) for name in options],
        encoding_key(config.encoding),
        max_length,
        digest_tokenizer(tokenizer),
        digest_source(__name__),
    ]
    folder = cached(
        config.cache_dir,
        "bert",
        cache_key,
        lambda empty: _build(empty, splits, config, tokenizer, max_length),
    )

    schema = Schema.load(folder)
    datasets = {name: _open(folder / name) for name in json.loads((folder / "sets.json").read_text())}
    log.info("rows: %s", ", ".join(f"{name} {len(dataset)}" for name, dataset in datasets.items()))
    columns, labels = schema.columns, schema.labels
    outputs = "" if labels.kind == "regression" else f" with {len(labels.names)} labels"
    log.info("%s%s, from text %s and label %s", labels.kind, outputs, columns.texts, columns.labels)
    validation = next((name for name in (*splits.dev, _HELD_OUT) if name in datasets), None)
    if validation is None:
        log.info("there is no dev set, so no best/ is chosen; --holdout 0.1 makes one from the training rows")
    return Corpus(schema, datasets.pop("train"), datasets, validation, digests, Ragged(folder / "texts"))


def _build(
    folder: Path, splits: Splits, config: Config, tokenizer: PreTrainedTokenizerBase, max_length: int
) -> None:
    """Fills the cache: each set's tokens, targets and line numbers, and the schema."""
    task = None if config.task == "auto" else config.task
    train = read_examples(splits.train, config, multi_label=task == "multi-label", encoding=config.encoding)
    labels = learn_labels(train, task)
    metric = "matthews" if train.cola else _USUAL_METRICS[labels.kind]
    schema = Schema(train.columns, labels, max_length, metric)
    # From here on the columns are known by name, and a test file may lack the label's.
    without_columns = replace(config, text_column=None, pair_column=None, label_column=None)
    others = read_scored(splits, without_columns, schema, config.encoding)
    targets = labels.encode(train)
    held = np.zeros(len(targets), dtype=bool)
    if config.holdout or not others:
        held = hold_out(targets, config.holdout or 0.1, config.split_seed)

    # Each set's examples, their targets, and a mask of the rows that belong to it.
    sets = {"train": (train, targets, ~held)}
    if held.any():
        sets[_HELD_OUT] = (train, targets, held)
    for name, other in others.items():
        sets[name] = (other, labels.encode(other), np.ones(len(other.texts), bool))
    for name, (examples, their_targets, chosen) in sets.items():
        texts = [examples.texts[row] for row in np.flatnonzero(chosen)]
        write_ragged(folder / name, tokenise(tokenizer, texts, max_length, name), np.int32)
        np.save(folder / f"{name}.targets.npy", their_targets[chosen])
        np.save(folder / f"{name}.lines.npy", np.array(examples.lines)[chosen])
    written = (json.dumps(train.texts[row]).encode() for row in np.flatnonzero(~held))
    write_ragged(folder / "texts", map(bytearray, written), np.uint8)
    schema.save(folder)
    (folder / "sets.json").write_text(json.dumps(list(sets)))


def read_scored(
    splits: Splits, options: LabelOptions, schema: Schema, encoding: str | None = None
) -> dict[str, Examples]:
    """Reads the dev sets, and those test sets that have labels."""
    scored = {}
    for name, shards in (splits.dev | splits.test).items():
        multi_label = schema.labels.kind == "multi-label"
        examples = read_examples(
            shards,
            options,
            schema.columns,
            may_be_unlabelled=name in splits.test,
            multi_label=multi_label,
            encoding=encoding,
        )
        if examples.columns.labels:
            scored[name] = examples
        else:
            log.warning("%s has no labels, so it is not scored; samestep predict labels it", shards[0].name)
    return scored


def hold_out(targets: NDArray[np.number], share: float, seed: int) -> NDArray[np.bool_]:
    """A mask of validation rows: a stratified sample of about the fraction `share`.

    It takes evenly spaced rows of the data sorted by label, which works for scores and label sets too.
    """
    chance = keys(key(seed, Purpose.SPLIT), np.arange(len(targets)))
    # By label, and at random among rows of the same label.
    order = np.lexsort([chance, *targets.reshape(len(targets), -1).T])
    if targets.dtype.kind == "i":
        # A class's only row is of more use in training.
        classes = targets.astype(np.int64)
        class_sizes = np.bincount(classes)
        order = order[class_sizes[classes[order]] > 1]
    count = min(max(1, round(share * len(targets))), len(order) // 2)
    if not count:
        raise InputError(f"{len(targets)} rows are too few to hold some out; add rows, or a dev file")
    held = np.zeros(len(targets), dtype=bool)
    evenly_spaced = ((np.arange(count) + 0.5) * len(order) / count).astype(int)
    held[order[evenly_spaced]] = True
    return held


def _open(stem: Path) -> TextDataset:
    def mapped(part: str) -> NDArray[Any]:
        return np.asarray(np.load(f"{stem}.{part}.npy", mmap_mode="r"))

    return TextDataset(Ragged(stem), mapped("targets"), mapped("lines"))
