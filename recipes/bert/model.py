"""The classifier: an encoder with a head for the labels, and its loss."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from common.files import column_name
from common.formats.texts import TextColumns
from common.runtime import InputError
from common.text import Encoder, Labels, TextModel, renaming_advice
from recipes.bert.config import EvalConfig
from recipes.bert.data import METRICS, Schema

_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}


def build_model(encoder: Encoder, labels: Labels, dropout: float | None = None) -> Any:
    problem = _PROBLEM_TYPES[labels.kind]
    return encoder.with_head(AutoModelForSequenceClassification, labels.names, dropout, problem_type=problem)


def load_model(folder: Path, pack: bool = False) -> tuple[TextModel, Schema]:
    """Opens a saved model, on the CPU."""
    schema, encoder = Schema.load(folder), Encoder(folder)
    return TextModel(build_model(encoder, schema.labels), encoder.tokenizer, schema.max_length, pack), schema


def model_as_it_is(config: EvalConfig, columns: TextColumns) -> tuple[TextModel, Schema]:
    """Opens --model with its own head, for data with these columns."""
    encoder = Encoder(str(config.model))
    names = encoder.as_it_is(config)
    if encoder.problem_type == _PROBLEM_TYPES["multi-label"]:
        labels = Labels("multi-label", names)
        if columns.labels[1:]:  # A column for each class, in any order.
            by_column = {column_name(name): name for name in names}
            if unknown := [each for each in columns.labels if column_name(each) not in by_column]:
                raise InputError(f"the model has no class {unknown[0]!r}. {renaming_advice(names)}")
            labels = Labels("multi-label", [by_column[column_name(each)] for each in columns.labels], True)
    else:
        labels = Labels("classification" if names[1:] else "regression", names)
    schema = Schema(columns, labels, encoder.fitting_length(config.max_length), METRICS[labels.kind][0])
    return TextModel(build_model(encoder, labels), encoder.tokenizer, schema.max_length, config.pack), schema


def row_losses(logits: Tensor, targets: Tensor, kind: str, smoothing: float = 0.0) -> Tensor:
    """Returns each row's loss. Label smoothing moves each target by that fraction towards an even guess."""
    if kind == "classification":
        return functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    if kind == "regression":
        return functional.mse_loss(logits, targets, reduction="none").mean(1)
    smoothed = targets * (1 - smoothing) + smoothing / 2
    return functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(1)
