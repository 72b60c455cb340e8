"""Keeps the garbage collector off the libraries' modules, which saves a third of a rank's start and exit.

Importing torch makes a million objects that live for good, and each full collection would visit them all.
"""

import gc

_USUAL = gc.get_threshold()


def begin() -> None:
    gc.set_threshold(1_000_000)


def end() -> None:
    gc.freeze()
    gc.set_threshold(*_USUAL)
