"""`--gpu-decode`: the loader only reads files, and nvJPEG decodes them where they are trained on.

Only that flag imports this file, so a copy of the recipe can delete it.
"""

import importlib
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import simplejpeg
import torch
from torch import Tensor

from common.data import generators_restored, seed_generators
from common.images.index import plain_jpeg
from common.images.pixels import read_image
from common.runtime import InputError
from recipes.imagenet.config import Crop
from recipes.imagenet.data import TrainingView, stack


@dataclass(frozen=True)
class Undecoded:
    """An image file's bytes. Not a tensor, so that it stays on the host, where nvJPEG wants it."""

    data: bytes
    crop: Crop
    seed: int
    """From the row's own, so that the augmentation still doesn't depend on the micro-batch."""


def keep_encoded(data: bytes, crop: Crop) -> Undecoded:
    """Takes the training transform's place in the loader's workers, and leaves the work for later."""
    return Undecoded(data, crop, random.getrandbits(64))


def collate(rows: list[tuple[Undecoded, int]]) -> tuple[list[Undecoded], Tensor]:
    """The files as a list, and their labels as a tensor."""
    return [image for image, _ in rows], torch.tensor([label for _, label in rows])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def decode_batch(rows: list[Undecoded], view: TrainingView, device: torch.device) -> Tensor:
    """Decodes, crops and augments a micro-batch on `device`. Pillow decodes what nvJPEG can't."""
    decoded, views = _plain_jpegs(rows, device), []
    # Under autocast, rotations would sample at coarsely rounded places.
    with generators_restored(), torch.autocast(device.type, enabled=False):
        for place, row in enumerate(rows):
            if (image := decoded.get(place)) is None:
                pixels = np.array(read_image(row.data, view.bit_depth))
                image = torch.tensor(pixels, device=device).permute(2, 0, 1)
            seed_generators(row.seed)
            top, left, height, width = view.box(row.crop, image.shape[1], image.shape[2])
            views.append(view.finish(image[:, top : top + height, left : left + width], row.crop.size))
    return stack(views)


@cache
def decoder_for(device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    """TorchCodec's, or else torchvision's, which is deprecated from 0.29 on.

    Each is tried on an image, since either may be too old, too new, or built without nvJPEG.
    """
    sample = _as_tensor(simplejpeg.encode_jpeg(np.zeros((16, 16, 3), np.uint8)))
    failures = []
    for module in ("torchcodec.decoders", "torchvision.io"):
        try:
            decoder = partial(importlib.import_module(module).decode_jpeg, mode="RGB", device=device)
            decoder([sample])
        except (ImportError, AttributeError, OSError, RuntimeError) as error:
            failures.append(f"\n  {module}: " + str(error).strip().partition("\n")[0])
        else:
            return decoder
    raise InputError(
        f"--gpu-decode has no JPEG decoder for {device.type}. Install the gpu-decode extra, which is"
        " `pip install 'torchcodec>=0.16'`, in a build for this torch and CUDA." + "".join(failures)
    )


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _plain_jpegs(rows: list[Undecoded], device: torch.device) -> dict[int, Tensor]:
    """The images that nvJPEG can decode, by their position in the batch."""
    decoder = decoder_for(device)
    plain = [place for place, row in enumerate(rows) if plain_jpeg(row.data)]
    encoded = [_as_tensor(rows[place].data) for place in plain]
    if device.type == "cuda":
        # nvJPEG writes from a stream of its own, into memory that queued kernels may still be using.
        torch.cuda.current_stream(device).synchronize()
    try:
        return dict(zip(plain, decoder(encoded), strict=True)) if plain else {}
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # One file that nvJPEG refuses fails them all.
        warnings.warn(f"--gpu-decode failed, so a batch is decoded on the CPU: {error}", stacklevel=1)
        return {}
