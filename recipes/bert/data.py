"""Reads and tokenises a run's data once, into a memory-mapped cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.files import (
    ModelCard,
    Ragged,
    Rows,
    Splits,
    account,
    digest_files,
    digest_source,
    hold_out,
    row_id,
    write_ragged,
)
from common.formats import texts
from common.runtime import InputError, counted
from common.text import (
    Corpus,
    Examples,
    LabelCensus,
    Labels,
    Row,
    Tokeniser,
    cached_corpus,
    digest_tokenizer,
    renaming_advice,
    shop_messages,
    write_sets,
)
from recipes.bert.config import Config, LabelOptions

METRICS = {
    "classification": ("accuracy", "f1", "matthews", "loss"),
    "multi-label": ("f1", "f1_macro", "accuracy", "loss"),
    "regression": ("pearson", "spearman", "loss"),
}
"""For each kind of labels. The first is the usual one."""


@dataclass(frozen=True)
class Schema(ModelCard):
    """What a model must remember of its training data, to read other data in the same way."""

    file_name = "schema.json"
    is_versioned = False

    columns: texts.TextColumns
    labels: Labels
    max_length: int
    metric: str
    """The one that this task is usually judged by."""
    drops_minus_one: bool = False


class TextDataset:
    """One set's rows of (tokens, target), without padding. `write_tokens` has stored the tokens."""

    def __init__(self, examples: Examples, labels: Labels) -> None:
        self.examples, self.labels = examples, labels
        self.tokens = Ragged(Path(f"{examples.stem}-tokens"))

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, row: int) -> Row:
        return self.tokens[row], self.labels.encode(self.examples[row].label)

    def describe(self, row: int) -> list[Any]:
        """Returns a row's line, label and texts, for `samestep rows`."""
        line, sides, label = self.examples[row]
        return [f"line {line}", self.labels.decode(self.labels.encode(label)), *sides]

    def row_id(self, row: int) -> str:
        _, sides, label = self.examples[row]
        return row_id(sides, label)


def targets_of(examples: Examples, labels: Labels) -> NDArray[Any]:
    first = labels.encode(examples[0].label)
    return np.fromiter((labels.encode(each.label) for each in examples), (first.dtype, first.shape))


def load_corpus(config: Config, tokenizer: Any, max_length: int) -> tuple[Corpus, Schema]:
    """Finds, reads and tokenises the data. Every rank calls this, and one of them builds the cache."""
    splits = texts.find_texts(config.data or shop_messages(config.cache_dir), config, config.cache_dir)
    sets = {"train": splits.only("train", texts.PLAIN_TABLE), **splits.val, **splits.test}
    key = [config.task, config.minus_one, max_length, digest_tokenizer(tokenizer), digest_source(__name__)]
    digests = {f"the {name} data": digest_files(paths) for name, paths in sets.items()}
    build = partial(_build, splits, config, tokenizer, max_length)
    corpus = cached_corpus("bert", config, splits, digests, key, build)
    return corpus, Schema.load(corpus.folder)


def _build(splits: Splits, config: Config, tokenizer: Any, max_length: int, folder: Path) -> None:
    task, drops_minus_one = None if config.task == "auto" else config.task, config.minus_one == "missing"
    rows, census = texts.text_rows(splits.only("train"), config), LabelCensus()
    examples = Examples.write(folder / "all-rows", census.watch(texts.labelled(rows, task, drops_minus_one)))
    columns = texts.columns_of(rows)
    labels = census.labels(columns.labels, task, config.minus_one == "ask")
    names = shorten(", ".join(labels.names), 150)
    account.note(f"the task is {labels.kind}, with {len(labels.names)} outputs: {names}")
    metric = "matthews" if texts.is_cola(rows.table) else METRICS[labels.kind][0]
    schema = Schema(columns, labels, max_length, metric, drops_minus_one)
    schema.save(folder)

    # From here on the columns are known by name, since a flag's number may be another column's.
    options = replace(config, text_column=None, pair_column=None, label_column=None)
    scored, held = read_scored(splits.val | splits.test, splits, options, schema), None
    if replace(splits, test={name: [] for name in splits.test if name in scored}).holds_out(config):
        held = hold_out(examples.ids(config.split_seed), config, targets_of(examples, labels))
    tokenise = Tokeniser(tokenizer, max_length)
    sets = write_sets(examples, held, scored, config.split_seed)
    for each in sets.values():
        write_tokens(each, tokenise)


def read_scored(
    sets: Mapping[str, list[Path]],
    splits: Splits,
    options: LabelOptions,
    schema: Schema,
    as_it_is: bool = False,
) -> dict[str, Iterator[texts.Example]]:
    """Opens the sets to score. A test set may lack labels, and is then left out.

    `as_it_is` says that the classes are a pretrained model's, and not those of any training data.
    """

    def known(rows: Rows) -> Iterator[texts.Example]:
        count = 0
        for row, example in texts.labelled(rows, schema.labels.kind, schema.drops_minus_one):
            if fault := schema.labels.fault(example.label):
                if as_it_is and schema.labels.kind != "regression" and not options.skip_bad_rows:
                    advice = renaming_advice(schema.labels.names)
                    raise InputError(f"{row.where}: the model has no class {example.label!r}. {advice}")
                rows.reject(row, *fault)
            else:
                count += 1
                yield example
        if not count:
            raise InputError(f"{rows.table.path} has no row with a text and a label that the model knows")

    scored = {}
    for name, paths in sets.items():
        is_test = name in splits.test
        rows = texts.text_rows(paths, options, schema.columns, "optional" if is_test else "required")
        if is_test and not texts.has_labels(rows):
            account.note(
                f"{paths[0].name} has no labels, so it is not scored; samestep predict labels it", True
            )
        else:
            scored[name] = known(rows)
    return scored


def write_tokens(examples: Examples, tokenise: Tokeniser) -> None:
    name = examples.stem.name
    sides = counted((each.texts for each in examples), f"tokenising {name}", len(examples))
    write_ragged(Path(f"{examples.stem}-tokens"), tokenise(sides), np.int32)
    tokenise.note_cuts(name)
