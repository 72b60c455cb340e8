"""Which row an epoch draws at each position. Every sampler and loader reads this one sequence."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .checks import check_whole, checked_weights, fingerprint
from .order import Indices, Purpose, key, permute, uniform

Identity = dict[str, Any]
"""All that decides an order, as plain values. A saved position holds only where it is equal."""


@dataclass(frozen=True, eq=False)
class Draws:
    """Rows drawn in one epoch: a step, or a part of one."""

    epoch: int
    rows: Indices
    positions: Indices
    """Where in the epoch each row was drawn. It seeds the row, so two draws of one row differ."""
    size: Any = None
    """The phase's. With one, a row is read as `dataset[row, size]`."""
    items: NDArray[np.object_] | None = None
    """The rows themselves, where they come from a stream and can't be looked up."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Indices | slice) -> "Draws":
        items = None if self.items is None else self.items[which]
        return Draws(self.epoch, self.rows[which], self.positions[which], self.size, items)

    def without_items(self) -> Self:
        return self if self.items is None else replace(self, items=None)


class Drawing:
    """By default, each row once an epoch.

    `subset` is the ids of the rows to use, or a share of them, chosen by the seed. `weights` draw with
    or without `replacement`. `repeats` draws each row that many times in succession, for repeated
    augmentation. `epoch_size` is the number of draws, by default as many as there are rows to use; an
    epoch that is longer goes round them again, in a new order.
    """

    def __init__(
        self,
        rows: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        weights: ArrayLike | None = None,
        replacement: bool = True,
        subset: ArrayLike | None = None,
        repeats: int = 1,
        epoch_size: int | None = None,
    ) -> None:
        if rows < 1:
            raise ValueError("the dataset is empty")
        check_whole(1, repeats=repeats, epoch_size=epoch_size)
        if not isinstance(seed, int | np.integer):
            raise ValueError(f"seed must be a whole number that all ranks share, not {seed!r}")
        self.rows, self.seed, self.shuffle, self.repeats = int(rows), int(seed), bool(shuffle), int(repeats)
        self.replacement = replacement and weights is not None
        self.subset = None if subset is None else self._checked_subset(subset)
        self._available = self.rows if self.subset is None else len(self.subset)
        self._weights = None if weights is None else checked_weights(weights, rows)
        if self._weights is not None and self.subset is not None:
            self._weights = checked_weights(self._weights[self.subset], self._available)
        if self._weights is not None and not replacement:
            self._available = int(np.count_nonzero(self._weights))
            if epoch_size and epoch_size > self._available * repeats:
                raise ValueError(
                    f"can't draw {epoch_size} rows without replacement: {self._available} have a weight"
                )
        self._size = int(epoch_size or self._available)
        self._ranked: tuple[int, Indices] | None = None

    def _checked_subset(self, subset: ArrayLike) -> Indices:
        ids = np.asarray(subset)
        if ids.ndim == 0:
            if ids.dtype.kind not in "iuf" or not 0 < ids <= 1:
                raise ValueError(
                    f"subset is a list of row ids, or a share above 0 and up to 1, not {subset!r}"
                )
            # A prefix of one order, so that a larger share holds a smaller one.
            positions = np.arange(max(1, round(float(ids) * self.rows)))
            return np.sort(permute(positions, self.rows, key(self.seed, Purpose.SUBSET)))
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise ValueError("subset must list at least one row id; for a mask, use np.flatnonzero(mask)")
        if len(outside := ids[(ids < 0) | (ids >= self.rows)]):
            raise ValueError(f"subset has row {outside[0]}, but the dataset has {self.rows} rows")
        return ids.astype(np.int64)

    def __len__(self) -> int:
        return self._size

    @cached_property
    def identity(self) -> Identity:
        return {
            "rows": self.rows,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "weights": fingerprint(self._weights),
            "replacement": bool(self.replacement),
            "subset": fingerprint(self.subset),
            "repeats": self.repeats,
            "epoch_size": self._size,
        }

    def rows_at(self, epoch: int, positions: Indices) -> Indices:
        if self.repeats > 1:
            positions = positions // self.repeats
        if self._weights is None:
            chosen = self._unweighted(epoch, positions)
        elif self.replacement:
            chance = uniform(key(self.seed, Purpose.WEIGHTED_DRAW, epoch), positions)
            chosen = np.searchsorted(self._running_shares, chance, side="right")
        else:
            chosen = self._by_rank(epoch)[positions]
        return chosen if self.subset is None else self.subset[chosen]

    def _unweighted(self, epoch: int, positions: Indices) -> Indices:
        if not self.shuffle:
            # A short epoch goes on where the one before ended.
            before = epoch * -(-self._size // self.repeats) % self._available
            return (positions + before) % self._available
        if self._size <= self._available:
            return permute(positions, self._available, key(self.seed, Purpose.ORDER, epoch))
        laps, chosen = np.divmod(positions, self._available)
        for lap in np.unique(laps).tolist():
            stream = key(self.seed, Purpose.ORDER, epoch, lap)
            chosen[laps == lap] = permute(chosen[laps == lap], self._available, stream)
        return chosen

    @cached_property
    def _running_shares(self) -> NDArray[np.float64]:
        assert self._weights is not None
        running = np.cumsum(self._weights)
        running /= running[-1]
        return running

    def _by_rank(self, epoch: int) -> Indices:
        """Sorting by an exponential number over the weight equals drawing one by one without replacement."""
        if self._ranked is None or self._ranked[0] != epoch:
            assert self._weights is not None
            drawable = np.flatnonzero(self._weights)
            chance = uniform(key(self.seed, Purpose.WEIGHTED_DRAW, epoch), drawable)
            with np.errstate(over="ignore"):
                arrivals = -np.log1p(-chance) / self._weights[drawable]
            self._ranked = epoch, drawable[np.argsort(arrivals, kind="stable")]
        return self._ranked[1]
