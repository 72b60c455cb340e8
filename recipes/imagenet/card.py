"""All that a saved model needs beside its weights."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, Self

from common.runtime.runs import read_typed_record, write_record
from recipes.imagenet.config import ViewOptions

_FILE = "classifier.json"


@dataclass(frozen=True, kw_only=True)
class Card:
    architecture: str
    classes: list[str]
    size: int = 224
    """The side of an image in evaluation."""
    crop: float = 0.875
    rectangular: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def viewed(self, options: ViewOptions) -> Self:
        """With the flags that were given."""
        rectangular = self.rectangular if options.rectangular is None else options.rectangular
        return replace(
            self,
            size=options.eval_size or self.size,
            crop=options.eval_crop or self.crop,
            rectangular=rectangular,
        )

    def save(self, folder: Path) -> None:
        write_record(folder / _FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return read_typed_record(folder / _FILE, cls)
