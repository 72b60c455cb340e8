"""For `--shard` on a CPU, where every pass allocates and frees each block several times."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HUGE_PAGE = 2**21


def ask_for_huge_pages() -> None:
    """Large tensors then cost far fewer page faults. It must come before torch's first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def return_large_tensors() -> None:
    """Left alone, glibc keeps the holes that gathered blocks leave, which add up to more than the model."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _HUGE_PAGE)
        # Small tensors, such as most activations, should find their pages again in the next pass.
        libc.mallopt(_M_TRIM_THRESHOLD, 32 * _HUGE_PAGE)
