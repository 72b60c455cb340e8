"""Keeps Lightning from losing rows when it resumes a `Loader` in the middle of an epoch.

After `load_state_dict`, `len(loader)` is the number of batches that remain. Lightning reads `len` once, just
after loading, and takes it for the length of every epoch, so it would cut all of them short. It needs the
length of the whole epoch instead.

Lightning calls no hook on a loader, and its calls (load, `iter`, `len`) are ones that a hand-written loop
makes too, in the same order. So only the caller's module tells the two apart.
"""

import sys

_PACKAGES = ("lightning", "pytorch_lightning")


def is_the_caller() -> bool:
    """Whether Lightning called the function that asks. Without Lightning imported, no frame is looked at."""
    if not any(package in sys.modules for package in _PACKAGES):
        return False
    # Frame 0 is this function, and frame 1 is the one that asks.
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.partition(".")[0] in _PACKAGES
