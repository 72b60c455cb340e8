"""The demo: shapes of any colour, size and angle on a mottled ground."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from common.files.cache import cached
from common.files.source import digest_source

# Each corner's distance from the centre, going round once.
_SHAPES = {"disc": [1.0] * 40, "square": [1.1] * 4, "star": [1.2, 0.45] * 5, "triangle": [1.2] * 3}
_IMAGES_PER_CLASS = {"train": 100, "val": 25}


def demo_folder(cache_dir: Path | None) -> Path:
    """The folder of the demo data, which is generated into the cache on first use."""
    return cached(cache_dir, "shapes", digest_source(__name__), _write)


def _write(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for split, count in _IMAGES_PER_CLASS.items():
        for name, radii in _SHAPES.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                _drawn(np.array(radii), generator).save(
                    folder / split / name / f"{number:03d}.jpg", quality=90
                )


def _drawn(radii: np.typing.NDArray[np.float64], generator: np.random.Generator) -> Image.Image:
    size = generator.integers(112, 145, 2)
    image = Image.fromarray(generator.integers(0, 110, (5, 5, 3), np.uint8)).resize(size.tolist())
    angles = 2 * np.pi * (np.arange(len(radii)) / len(radii) + generator.random())
    corners = generator.uniform(24, 36) * radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    corners += size / 2 + generator.uniform(-10, 10, 2)
    ImageDraw.Draw(image).polygon(corners.ravel().tolist(), tuple(generator.integers(130, 256, 3).tolist()))
    return image
