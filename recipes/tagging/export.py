"""`samestep export`: a saved tagger for ONNX Runtime."""

from pathlib import Path

from common.text.export import encoder_to_onnx
from recipes.tagging.model import Tagger


def to_onnx(folder: Path, out: Path) -> None:
    tagger = Tagger.load(folder)
    encoder_to_onnx(tagger.model, tagger.tokenizer, tagger.card.max_length, out)
    tagger.card.save(out)
