"""Keeps the garbage collector off the libraries' modules, which shortens a rank's start and exit.

Importing torch makes a million objects that live for good, and each full collection would visit them all.
"""

import gc
import importlib

from common.runtime.errors import InputError

_USUAL = gc.get_threshold()


def begin() -> None:
    gc.set_threshold(1_000_000)


def load_torch() -> None:
    """A missing CUDA library fails the import itself."""
    try:
        importlib.import_module("torch")
    except (ImportError, OSError, ValueError) as error:
        raise InputError(
            f"torch can't be loaded: {error}. Take other CUDA versions out of LD_LIBRARY_PATH, or get torch's"
            " own libraries back with `pip install --force-reinstall torch torchvision`."
        ) from None


def end() -> None:
    gc.freeze()
    gc.set_threshold(*_USUAL)
