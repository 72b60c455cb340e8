"""The words by which the name of a file or folder says which split it holds."""

import re
from collections.abc import Mapping

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test",),
}


def split_named(word: str, also: Mapping[str, str] | None = None) -> str | None:
    """The split that a lower-case word stands for: "train", "val", "test" or None.

    `also` gives, by split, a regular expression for further words that one field uses, such as WMT's
    newstest2014. They aren't in the shared table, since a file that is ignored today would join its run.
    """
    for split, names in SPLIT_NAMES.items():
        if word in names:
            return split
    for split, pattern in (also or {}).items():
        if re.fullmatch(pattern, word):
            return split
    return None


def split_in(name: str) -> str | None:
    """The one split that a name's words stand for, as in trainLabels.csv or imagenet1k-validation-0.tar."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {split_named(word.lower(), {"test": "testing"}) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None
