"""The one hold-out, and the rows that are both trained on and scored, which flatter a model."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.data.order import Purpose, key, keys, permute
from common.files import account
from common.files.options import Splitting
from common.runtime.errors import InputError

Ids = NDArray[np.uint64]
"""A number for each row, which is the same where the content is."""
Mask = NDArray[np.bool_]

_ROWS_AT_ONCE = 2**20


def content_id(content: bytes) -> bytes:
    """Eight bytes, which `as_ids` takes end to end."""
    return hashlib.blake2b(content, digest_size=8).digest()


def as_ids(joined: bytes | bytearray) -> Ids:
    return np.frombuffer(joined, "<u8")


def hold_out(
    ids: Ids,
    options: Splitting,
    strata: NDArray[Any] | None = None,
    usual: float = 0.1,
    most: int | None = None,
    is_noted: bool = True,
) -> Mask:
    """A mask of validation rows. Each copy of a row goes where its first one does.

    Args:
        ids: Of all training rows.
        options: The user's flags.
        strata: Each row's class, speaker, score or vector of labels, over which the choice is spread evenly.
            The only row of a class or speaker, which whole numbers stand for, stays in training, except with
            --fold, which holds every row out once.
        usual: The fraction to take without --holdout.
        most: The most distinct rows to take without --holdout.
        is_noted: False if `ids` are a sample of a large corpus, whose true counts the caller notes.
    """
    groups = np.zeros(len(ids), np.int8) if strata is None else strata

    def among(rows: NDArray[np.int64]) -> Mask:
        if options.fold:
            return _in_fold(groups[rows], options.fold, options)
        share = options.holdout or min(usual, (most or len(rows)) / len(rows))
        return _RULES[options.split_rule](ids[rows], groups[rows], share, options)

    held = np.zeros(len(ids), bool)
    if not options.split_duplicates:
        _, firsts, copies = np.unique(ids, return_index=True, return_inverse=True)
        distinct = np.sort(firsts)
        held[distinct] = among(distinct)
        held = held[firsts[copies]]
    # Also where too few rows differ for any to be spared. `count_shared` then says what that has cost.
    if not held.any():
        held = among(np.arange(len(ids)))
    if held.all() or not held.any():
        raise InputError(f"{len(ids)} rows are too few to hold some out; add rows, or a validation file")
    if is_noted:
        account.note(f"held out {held.sum():,} of the {len(ids):,} training rows for validation")
    return held


def _by_stratum(strata: NDArray[Any], options: Splitting) -> NDArray[np.int64]:
    """The rows, sorted by stratum and at random within each."""
    chance = keys(key(options.split_seed, Purpose.SPLIT), np.arange(len(strata)))
    return np.lexsort([chance, *strata.reshape(len(strata), -1).T])


def _in_fold(strata: NDArray[Any], fold: str, options: Splitting) -> Mask:
    """Deals the sorted rows to the folds in turn, so that their parts of a class differ by at most one."""
    number, count = map(int, fold.split("/"))
    if number > count or count < 2:
        raise InputError(f"--fold takes one of two or more parts, such as 2/5, and not {fold}")
    if len(strata) < count:
        raise InputError(f"{len(strata)} different rows are too few for {count} folds")
    held = np.zeros(len(strata), bool)
    held[_by_stratum(strata, options)[number - 1 :: count]] = True
    return held


def _evenly(_: Ids, strata: NDArray[Any], share: float, options: Splitting) -> Mask:
    """Evenly spaced rows of the sorted data."""
    order = _by_stratum(strata, options)
    if strata.dtype.kind == "i" and strata.ndim == 1:
        order = order[np.bincount(strata)[strata[order]] > 1]
    count = min(max(1, round(share * len(strata))), len(order) // 2)
    held = np.zeros(len(strata), bool)
    held[order[((np.arange(count) + 0.5) * len(order) / max(count, 1)).astype(int)]] = True
    return held


def _per_class(_: Ids, classes: NDArray[Any], share: float, options: Splitting) -> Mask:
    shuffled = _shuffled(len(classes), options)
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    held = np.zeros(len(classes), bool)
    for rows in np.split(by_class, np.cumsum(np.bincount(classes))[:-1]):
        held[rows[: min(max(1, round(share * len(rows))), len(rows) - 1)]] = True
    return held


def _per_speaker(_: Ids, speakers: NDArray[Any], share: float, options: Splitting) -> Mask:
    count = max(1, round(share * len(speakers)) if options.holdout else min(len(speakers) // 20, 100))
    shuffled = _shuffled(len(speakers), options)
    last_of_each = len(shuffled) - 1 - np.unique(speakers[shuffled][::-1], return_index=True)[1]
    return np.isin(np.arange(len(speakers)), np.delete(shuffled, last_of_each)[:count])


def _by_text(ids: Ids, _: NDArray[Any], share: float, __: Splitting) -> Mask:
    """The ids must depend on the seed."""
    return ids.byteswap() < np.uint64(share * 2**64)


def _shuffled(count: int, options: Splitting) -> NDArray[np.int64]:
    return permute(np.arange(count), count, key(options.split_seed, Purpose.SPLIT))


# Stored runs of imagenet, tacotron2 and tagging keep their held-out rows through the last three.
_RULES: dict[str, Callable[..., Mask]] = {"even": _evenly, "none": _evenly}
_RULES |= {"per-class": _per_class, "per-speaker": _per_speaker, "by-text": _by_text}


def count_shared(trained: Sequence[Ids], scored: Ids, name: str, unit: str = "rows") -> int:
    """Counts the rows of the set `name` that are in one of the training sets too, for `Task.shared_rows`."""
    is_shared = np.zeros(len(scored), bool)
    for ids in trained:
        for first in range(0, len(ids), _ROWS_AT_ONCE):
            ordered = np.sort(ids[first : first + _ROWS_AT_ONCE])
            is_shared |= ordered.take(ordered.searchsorted(scored), mode="clip") == scored
    if shared := int(is_shared.sum()):
        account.note(
            f"{name}: {shared} of {len(scored)} {unit} are also in the training data,"
            " which flatters its scores",
            is_warning=True,
        )
    return shared
