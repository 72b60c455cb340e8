"""`samestep export`: a saved model for ONNX Runtime."""

from pathlib import Path

from common.text.export import encoder_to_onnx
from recipes.bert.model import Pretrained
from recipes.bert.schema import Schema


def to_onnx(folder: Path, out: Path) -> None:
    schema, pretrained = Schema.load(folder), Pretrained(folder)
    model, takes_pairs = pretrained.classifier(schema.labels), len(schema.columns.texts) > 1
    encoder_to_onnx(model, pretrained.tokenizer, schema.max_length, out, takes_pairs)
    schema.save(out)
