"""All that a saved model needs beside its weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from common.files.atomic import write_json
from common.files.cards import ModelCard
from recipes.imagenet.config import ViewOptions

TRANSFORMERS = "transformers/"
"""Begins the architecture of a model from that library."""
RESAMPLING = {"bilinear": 2, "bicubic": 3}
"""Pillow's numbers."""


@dataclass(frozen=True, kw_only=True)
class Card(ModelCard):
    """A classifier's architecture, class names and preprocessing for evaluation."""

    file_name = "classifier.json"

    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    """What a model from the Hugging Face hub says of its architecture."""
    classes: list[str]
    multi_label: bool = False
    """Each class has a probability of its own, and any number of them may apply."""
    size: int = 224
    """The side of an image in evaluation."""
    crop: float = 0.875
    """The fraction of the shorter side that the centre crop keeps."""
    rectangular: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def viewed(self, options: ViewOptions) -> Self:
        """A copy with the evaluation size and crop that the flags give."""
        rectangular = self.rectangular if options.rectangular is None else options.rectangular
        return replace(
            self,
            size=options.eval_size or self.size,
            crop=options.eval_crop or self.crop,
            rectangular=rectangular,
        )

    def save_preprocessor(self, folder: Path) -> None:
        """For transformers' AutoImageProcessor, which then crops images as the recipe does."""
        processor = {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": int(self.size / self.crop + 1e-6)},
            "crop_size": {"height": self.size, "width": self.size},
            "resample": RESAMPLING[self.interpolation],
            "image_mean": self.mean,
            "image_std": self.std,
        }
        write_json(folder / "preprocessor_config.json", processor)
