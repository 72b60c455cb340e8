"""Any image file as upright RGB bytes, recognised by its content."""

import io
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

Pixels = NDArray[np.uint8]
"""Height, width and the three colours."""

MOST_PIXELS = 250_000_000
# Not all that Pillow knows: some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")

Image.MAX_IMAGE_PIXELS = None  # MOST_PIXELS takes its place.
# Damaged metadata does no harm, and would be reported in every epoch.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


class BadImage(Exception):
    """A file can't be decoded. The message, such as "is empty", is to follow the file's name."""


class NotAnImage(BadImage):
    """The content is of no known image format, as opposed to a damaged file of one."""


class Box(NamedTuple):
    """A rectangle of an image, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: Pixels) -> Pixels:
        """The pixels inside the box, as a view."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


def decode(data: bytes) -> Pixels:
    """Decodes a whole image with Pillow, and applies its EXIF rotation. Raises `BadImage`."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise BadImage(f"has {image.width} x {image.height} pixels, over the limit of {MOST_PIXELS:,}")
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(_as_rgb(image))
    except UnidentifiedImageError:
        raise NotAnImage(f"is none of {', '.join(_FORMATS)}" if data else "is empty") from None
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadImage(f"is damaged ({error})") from None


def decode_crop(data: bytes, choose_box: Callable[[int, int], Box], size: int) -> Pixels:
    """The part of an image that `choose_box(height, width)` picks.

    The caller resizes it to `size`, so a faster decoder may return it shrunk, down to that size.
    """
    pixels = decode(data)
    return choose_box(pixels.shape[0], pixels.shape[1]).of(pixels)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # convert() would clip these at 255 instead of scaling them.
        values, white = np.asarray(image, np.float64), 1 if image.mode == "F" else 65535
        # Fewer bits in a wider type would come out as black.
        if not 0 <= values.min() <= values.max() <= white or 0 < values.max() < 256 < white:
            raise BadImage(f"has values from {values.min():g} to {values.max():g}, where white is {white}")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        # On white, as a viewer shows it. What lies under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
