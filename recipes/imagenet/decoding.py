"""Any image file as upright RGB bytes, recognised by its content."""

import io
import warnings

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
    """Its message goes on from the file's name."""


class NotAnImage(BadImage):
    pass


def decode(data: bytes) -> Pixels:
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
