"""Decodes only as much of a JPEG as a training crop needs."""

import struct
from typing import NamedTuple

import simplejpeg
from PIL import ExifTags, Image

from recipes.imagenet.decoding import MOST_PIXELS, Pixels

_BASELINE, _PROGRESSIVE, _EXIF = (0xC0, 0xC1), 0xC2, 0xE1


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: Pixels) -> Pixels:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


class Jpeg(NamedTuple):
    data: bytes
    height: int
    width: int
    height_at: int | None
    """Where the header states the height. None if the file is progressive, with each row in every scan."""

    def crop(self, box: Box, size: int) -> Pixels:
        """The box, shrunk by up to 8 as long as both sides keep `size`. Raises ValueError on any flaw."""
        data, height = self.data, self.height
        if self.height_at:
            # Told that the image ends below the box, the decoder stops there.
            height = box.top + box.height
            data = b"".join([data[: self.height_at], height.to_bytes(2), data[self.height_at + 2 :]])
        # Only these factors have vectorised code.
        factor = next((factor for factor in (8, 4, 2) if min(box[2:]) >= size * factor), 1)
        pixels = simplejpeg.decode_jpeg(
            data,
            min_height=-(-height // factor),
            min_width=-(-self.width // factor),
            fastupsample=True,
            strict=height == self.height,
        )
        return Box(*(value * pixels.shape[1] // self.width for value in box)).of(pixels)

    def flaw(self) -> str | None:
        """What the decoder has to say of all the data, which it reads at an eighth of the size."""
        try:
            simplejpeg.decode_jpeg(self.data, "GRAY", min_height=1, min_width=1)
        except ValueError as error:
            return str(error)
        return None


def plain_jpeg(data: bytes) -> Jpeg | None:
    """The header of an upright, 8-bit JPEG in grey or colour. None for any other file."""
    at, found = 2, None
    while data.startswith(b"\xff\xd8") and at + 10 <= len(data) and data[at] == 0xFF:
        marker, length, bits, height, width, colours = struct.unpack_from(">BHBHHB", data, at + 1)
        if marker == 0xDA:  # The pixels begin.
            return found
        if marker == _EXIF and not _is_upright(data[at + 4 : at + 2 + length]):
            return None
        if marker in (*_BASELINE, _PROGRESSIVE):
            if bits != 8 or colours not in (1, 3) or not 0 < height * width <= MOST_PIXELS:
                return None
            found = Jpeg(data, height, width, at + 5 if marker in _BASELINE else None)
        at += 2 + length
    return None


def _is_upright(segment: bytes) -> bool:
    if not segment.startswith(b"Exif"):
        return b"tiff:Orientation" not in segment  # XMP, which Pillow obeys too.
    exif = Image.Exif()
    try:
        exif.load(segment)
        return exif.get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # The general decoder judges damaged metadata.
        return False
