"""Data loading that gives the same steps on any number of processes.

This folder needs only torch and NumPy, and works when copied into another project.
"""

from .batching import Cutter
from .loader import Loader, make_loader
from .order import Purpose, key
from .plan import Draws, Plan
from .seeding import seed_generators
from .shares import MicroBatch, Share, ShareLoader
from .weights import class_balanced_weights

__all__ = [
    "Cutter",
    "Draws",
    "Loader",
    "MicroBatch",
    "Plan",
    "Purpose",
    "Share",
    "ShareLoader",
    "class_balanced_weights",
    "key",
    "make_loader",
    "seed_generators",
]
