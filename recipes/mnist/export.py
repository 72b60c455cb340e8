"""`samestep export`: a saved model for ONNX Runtime. It takes `pixels` as bytes, by image, row and column."""

from pathlib import Path

import torch

from common.serving.onnx import write_onnx
from recipes.mnist.predict import saved_model


def to_onnx(folder: Path, out: Path) -> None:
    model = saved_model(folder)
    images = torch.randint(256, (5, *model.shape[:2].tolist()), dtype=torch.uint8)
    write_onnx(model, [{"pixels": images[:count]} for count in (2, 1, 5)], {0: "batch"}, out)
