"""Uses a model: its scores, in training and for `samestep eval`; `samestep predict`; and the export."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from common.formats import texts as tables
from common.runtime import InputError
from common.runtime.atomic import writing
from common.serving.onnx import write_onnx
from common.settings import Machine
from common.text import (
    Batch,
    Examples,
    TextModel,
    Tokeniser,
    logits_of,
    predict_texts,
    prepare_export,
    sets_to_score,
)
from common.training import (
    Scores,
    class_metrics,
    confidence_of,
    predict_rows,
    predict_set,
    rows_by_class,
    score_sets,
    with_class_columns,
)
from common.world import World
from recipes.bert.config import EvalConfig, PredictConfig
from recipes.bert.data import TextDataset, read_scored, write_tokens
from recipes.bert.exported.onnx import prediction_of
from recipes.bert.model import load_model, model_as_it_is, row_losses


def score(text: TextModel, dataset: TextDataset, machine: Machine, world: World) -> Scores:
    labels = dataset.labels

    def forward(model: Any, batch: Batch) -> list[dict[str, Any]]:
        logits, targets = logits_of(model, batch).cpu(), batch["targets"].cpu()
        losses = row_losses(logits, targets, labels.kind).tolist()
        return [
            judged(row) | {"label": labels.decode(target), "loss": loss}
            for row, target, loss in zip(logits.numpy(), targets.numpy(), losses, strict=True)
        ]

    def judged(logits: Any) -> dict[str, Any]:
        row = prediction_of(logits, labels.kind, labels.names)
        return row | {"confidence": confidence_of(logits, True)} if labels.kind == "multi-label" else row

    def known(number: int) -> dict[str, Any]:
        line, texts, _ = dataset.examples[number]
        return {
            "line": line,
            "id": dataset.row_id(number),
            **dict(zip(("text", "pair"), texts, strict=False)),
        }

    batching = text.batching(machine, dataset.tokens.lengths)
    rows = predict_set(text.model, forward, dataset, world=world, known=known, **batching)
    loss = {"loss": fmean(row["loss"] for row in rows)}
    if labels.kind == "regression":
        return Scores(loss | world.on_main(lambda: correlations(rows)), rows)
    return Scores(loss | class_metrics(rows, labels.names), rows, details=rows_by_class(rows, "line"))


def correlations(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    # It takes seconds to import, which only rank 0 needs to spend, and not before the first step.
    from scipy import stats

    both = [[row[key] for row in rows] for key in ("prediction", "label")]
    # They warn of a constant prediction, which the figures show anyway.
    with warnings.catch_warnings(action="ignore"):
        return {
            name: float(of(*both).statistic) if len(rows) > 1 else math.nan
            for name, of in {"pearson": stats.pearsonr, "spearman": stats.spearmanr}.items()
        }


def evaluate(folder: Path | None, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder`, or else --model, on a table or a folder's dev and test sets."""
    splits = tables.find_texts(config.data, config, config.cache_dir)
    sets = sets_to_score(splits)
    if folder:
        text, schema = load_model(folder, config.pack)
    else:
        first = tables.text_rows(next(iter(sets.values())), config, label="optional")
        text, schema = model_as_it_is(config, tables.columns_of(first))
    if not (scored := read_scored(sets, splits, config, schema, as_it_is=not folder)):
        raise splits.lacks("labelled dev or test")
    # The rows go into files, so that memory does not grow with a set.
    with TemporaryDirectory(prefix="samestep-", ignore_cleanup_errors=True) as scratch:
        datasets, tokenise = {}, Tokeniser(text.tokenizer, text.max_length)
        for name, rows in scored.items():
            with writing(Path(scratch)):
                write_tokens(examples := Examples.write(Path(scratch, name), rows), tokenise)
            datasets[name] = TextDataset(examples, schema.labels)
        text.model.to(world.device)
        score_sets(datasets, lambda dataset: score(text, dataset, config, world), config, world)


class _Labeller:
    """A saved model, as a function from texts, or from pairs of them, to their predictions."""

    def __init__(self, folder: Path, config: PredictConfig, world: World) -> None:
        self._text, self.schema = load_model(folder, config.pack)
        if self.schema.labels.kind == "regression" and config.needs_probabilities:
            raise InputError("--top-k and --probabilities need classes, but this model gives a score")
        self._text.model.to(world.device)
        self._config, self._world = config, world
        self.tokenise = Tokeniser(self._text.tokenizer, self._text.max_length)

    def __call__(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        rows = self.label(inputs)
        self.tokenise.note_cuts("the input")
        return rows

    def label(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        """Leaves it to the caller to note how many rows were cut."""
        rows = [(tokens, 0) for tokens in self.tokenise(map(self._texts_of, inputs))]
        batching = self._text.batching(self._config, [len(tokens) for tokens, _ in rows])
        return predict_rows(self._text.model, self._forward, rows, world=self._world, **batching)

    def _texts_of(self, given: Any) -> list[str]:
        texts, sides = [given] if isinstance(given, str) else given, len(self.schema.columns.texts)
        if not isinstance(texts, list | tuple) or [isinstance(text, str) for text in texts] != [True] * sides:
            raise InputError(f"the model takes {'pairs of ' * (sides > 1)}texts, and not {texts!r:.80}")
        # No tokenizer takes half a surrogate pair.
        return [text.encode(errors="replace").decode().strip() for text in texts]

    def _forward(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        logits, labels = logits_of(model, batch).cpu(), self.schema.labels
        rows = (prediction_of(row, labels.kind, labels.names) for row in logits.numpy())
        return with_class_columns(rows, logits, labels.names, self._config, labels.kind == "multi-label")


def predictor(folder: Path, config: PredictConfig, world: World) -> _Labeller:
    """For `load()`."""
    return _Labeller(folder, config, world)


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Labels each row of a table, or each line of another file, with the model saved in `folder`."""
    model = _Labeller(folder, config, world)
    predict_texts(config, model.label, world, model.schema.columns, model.schema.labels.names)
    model.tokenise.note_cuts(config.input.name)


def to_onnx(folder: Path, out: Path) -> None:
    """`samestep export`, which adds exported/onnx.py as the script."""
    text, schema = load_model(folder)
    batches = prepare_export(text, out, takes_pairs=len(schema.columns.texts) > 1)
    write_onnx(text.model, batches, {0: "batch", 1: "length"}, out)
    schema.save(out)
