"""How a process gets and returns host memory. On a CPU, page faults can take a tenth of a step."""

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HUGE_PAGE = 2**21


def ask_for_huge_pages() -> None:
    """Large tensors then cost far fewer page faults. It must come before torch's first tensor."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # Without them, torch would warn.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """Left alone, glibc returns the activations' pages after each step, and faults them in again."""
    # The first is the most that glibc allows.
    _set_thresholds(mapped_from=16 * _HUGE_PAGE, returned_from=256 * _HUGE_PAGE)


def return_large_tensors() -> None:
    """For `--shard`: glibc would keep the holes of gathered blocks, which add up to more than the model."""
    # Small tensors, such as most activations, should find their pages again in the next pass.
    _set_thresholds(mapped_from=_HUGE_PAGE, returned_from=32 * _HUGE_PAGE)


def _set_thresholds(mapped_from: int, returned_from: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, mapped_from)
        libc.mallopt(_M_TRIM_THRESHOLD, returned_from)
