"""The sampling order: which row of the dataset an epoch visits at each position.

A "row" is an index into the dataset. A "draw" is one visit to a row, and its "position" is its number within
the epoch. Rows and draws differ once there are weights or repeats, since a row can then be drawn twice. Every
sampler and loader reads this one sequence.
"""

import hashlib
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .order import Indices, Purpose, key, permute, uniform

Identity = dict[str, Any]
"""All that decides an order, as plain values. A saved position holds only where it is equal."""

# A mixture's datasets take their turns in random order among this many draws, and have their shares of those.
_BLOCK = 1024
_HASHED_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class Draws:
    """Some draws of one epoch, such as a step or a micro-batch. Index or slice it to take a part."""

    epoch: int
    rows: Indices
    """The index into the dataset of each draw."""
    positions: Indices
    """Where in the epoch each row was drawn. It seeds the row, so two draws of one row differ."""
    size: Any = None
    """The current phase's `size`, such as a resolution. With one, a row is read as `dataset[row, size]`."""
    items: NDArray[np.object_] | None = None
    """The rows themselves, where they come from a stream and can't be looked up."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Indices | slice) -> "Draws":
        items = None if self.items is None else self.items[which]
        return Draws(self.epoch, self.rows[which], self.positions[which], self.size, items)


class Mixture:
    """Mixes datasets in set proportions. Give it as the `weights` of `ConcatDataset(datasets)`.

    Each dataset goes through all its rows before any comes again, and goes on in the next epoch where it has
    stopped. Nothing is kept for each row.

    Args:
        datasets: In the order in which they are concatenated. Only their lengths are used.
        weights: Each dataset's proportion of the draws. They need not sum to 1.
        temperature: Instead of `weights`, makes the proportions follow size ** (1 / temperature). 1 keeps
            those of the sizes, and higher values even them out.
    """

    def __init__(
        self, datasets: Sequence[Sized], weights: ArrayLike | None = None, *, temperature: float | None = None
    ) -> None:
        if (weights is None) == (temperature is None):
            raise ValueError("give either weights or temperature")
        self.sizes = sizes = np.array([len(dataset) for dataset in datasets], np.int64)
        if not len(sizes) or not sizes.all():
            raise ValueError(f"mixing needs datasets with rows, but their sizes are {sizes.tolist()}")
        if weights is None:
            if not temperature or not temperature > 0:
                raise ValueError(f"temperature must be above 0, not {temperature}")
            weights = (sizes / sizes.max()) ** (1 / temperature)
        self.weights = checked_weights(weights, len(sizes), "dataset")
        # As whole numbers, they count exactly in a run of any length.
        self._parts: list[int] = np.rint(self.weights * 2**40).astype(np.int64).tolist()
        self.fingerprint = fingerprint(np.array([sizes, self._parts]))

    def rows_at(self, seed: int, epoch: int, draws: int, positions: Indices) -> Indices:
        """The rows at some positions of an epoch, where each epoch has so many `draws`."""
        sources, turns = np.empty_like(positions), np.empty_like(positions)
        for block, here in _grouped(positions // _BLOCK):
            start, stop = block * _BLOCK, min((block + 1) * _BLOCK, draws)
            before, after = (self._turns_among(int(epoch) * draws + each) for each in (start, stop))
            in_order = np.repeat(np.arange(len(before)), after - before)
            stream = key(seed, Purpose.SOURCES, epoch, block)
            mixed = in_order[permute(np.arange(len(in_order)), len(in_order), stream)]
            # Each dataset's turns are numbered in the order in which they come.
            numbers = np.empty_like(mixed)
            numbers[np.argsort(mixed, kind="stable")] = np.concatenate(list(map(np.arange, before, after)))
            sources[here], turns[here] = mixed[positions[here] - start], numbers[positions[here] - start]

        laps, rows = np.divmod(turns, self.sizes[sources])
        for both, here in _grouped(laps * len(self.sizes) + sources):
            lap, source = divmod(both, len(self.sizes))
            rows[here] = permute(rows[here], self.sizes[source], key(seed, Purpose.LAP, lap, source))
        return rows + (np.cumsum(self.sizes) - self.sizes)[sources]

    def _turns_among(self, draws: int) -> Indices:
        """How many of a run's first `draws` each dataset gets.

        Each takes its rounded share of what those before it have left. So the counts add up, and none falls
        as `draws` rises, which rounding all shares at once would not ensure.
        """
        counts, parts_left = [], sum(self._parts)
        for part in self._parts:
            counts.append(part and (2 * draws * part + parts_left) // (2 * parts_left))
            draws, parts_left = draws - counts[-1], parts_left - part
        return np.array(counts, np.int64)


def _grouped(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct value, with the places that have it."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)


class Drawing:
    """Maps an epoch's positions to rows. By default, that is a new shuffle of all rows in each epoch.

    The arguments are `make_loader`'s, and `rows` is the length of the dataset. Weighted draws are random even
    without `shuffle`. An epoch that is longer than the data goes through the rows again, in a new order.
    """

    def __init__(
        self,
        rows: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        weights: ArrayLike | Mixture | None = None,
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
        self.mixture: Mixture | None = None
        if isinstance(weights, Mixture):
            if (mixed := weights.sizes.sum()) != rows:
                raise ValueError(f"the mixture's datasets have {mixed} rows, but the dataset has {rows}")
            if subset is not None:
                raise ValueError("a Mixture takes no subset; mix subsets of its datasets instead")
            self.mixture, weights = weights, None
        self.replacement = replacement and weights is not None
        self.subset = None if subset is None else self._checked_subset(subset)
        # From here on, rows are numbered within the subset. `rows_at` maps them back at its end.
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
        self._latest_weighted_order: tuple[int, Indices] | None = None

    def _checked_subset(self, subset: ArrayLike) -> Indices:
        ids = np.asarray(subset)
        if ids.ndim == 0:
            if ids.dtype.kind not in "iuf" or not 0 < ids <= 1:
                raise ValueError(
                    f"subset is a list of row ids, or a fraction above 0 and up to 1, not {subset!r}"
                )
            # A prefix of one order, so that a larger fraction holds a smaller one.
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
        """The arguments that decide the order, with arrays as hashes. A resume compares them."""
        return {
            "rows": self.rows,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "weights": self.mixture.fingerprint if self.mixture else fingerprint(self._weights),
            "replacement": bool(self.replacement),
            "subset": fingerprint(self.subset),
            "repeats": self.repeats,
            "epoch_size": self._size,
        }

    def rows_at(self, epoch: int, positions: Indices) -> Indices:
        """The row that `epoch` draws at each of the `positions`. No earlier position is computed."""
        if self.repeats > 1:
            positions = positions // self.repeats
        if self.mixture:
            return self.mixture.rows_at(self.seed, epoch, ceil_div(self._size, self.repeats), positions)
        if self._weights is None:
            chosen = self._unweighted(epoch, positions)
        elif self.replacement:
            # Each position draws on its own from all rows, so the weights hold however the positions are
            # split among ranks.
            chance = uniform(key(self.seed, Purpose.WEIGHTED_DRAW, epoch), positions)
            chosen = np.searchsorted(self._cumulative_probabilities, chance, side="right")
        else:
            chosen = self._weighted_order(epoch)[positions]
        return chosen if self.subset is None else self.subset[chosen]

    def _unweighted(self, epoch: int, positions: Indices) -> Indices:
        if not self.shuffle:
            # A short epoch goes on where the one before ended.
            rows_per_epoch = ceil_div(self._size, self.repeats)
            before = epoch * rows_per_epoch % self._available
            return (positions + before) % self._available
        if self._size <= self._available:
            return permute(positions, self._available, key(self.seed, Purpose.ORDER, epoch))
        # The epoch is longer than the data, so each lap through the rows gets a shuffle of its own.
        laps, chosen = np.divmod(positions, self._available)
        for lap in np.unique(laps).tolist():
            stream = key(self.seed, Purpose.ORDER, epoch, lap)
            chosen[laps == lap] = permute(chosen[laps == lap], self._available, stream)
        return chosen

    @cached_property
    def _cumulative_probabilities(self) -> NDArray[np.float64]:
        assert self._weights is not None
        running = np.cumsum(self._weights)
        running /= running[-1]
        return running

    def _weighted_order(self, epoch: int) -> Indices:
        """All drawable rows, in the order in which sampling without replacement would take them.

        Give each row an exponential arrival time whose rate is its weight. Sorting by those times has the
        same distribution as drawing one row after another, and takes one sort for the epoch.
        """
        if self._latest_weighted_order is None or self._latest_weighted_order[0] != epoch:
            assert self._weights is not None
            drawable = np.flatnonzero(self._weights)
            chance = uniform(key(self.seed, Purpose.WEIGHTED_DRAW, epoch), drawable)
            # A tiny weight may overflow to infinity, which rightly sorts last.
            with np.errstate(over="ignore"):
                arrivals = -np.log1p(-chance) / self._weights[drawable]
            self._latest_weighted_order = epoch, drawable[np.argsort(arrivals, kind="stable")]
        return self._latest_weighted_order[1]


def class_balanced_weights(labels: ArrayLike) -> NDArray[np.float64]:
    """Sampling weights under which every class is drawn equally often.

    Args:
        labels: One class for each row, or a multi-label matrix of 0 and 1, rows by classes. In a matrix, a
            row gets the weight of its rarest class, and the rows with none form a class of their own.
    """
    values = np.asarray(labels)
    if values.size == len(values):
        values = values.reshape(-1)
        _, classes, counts = np.unique(values, return_inverse=True, return_counts=True)
        return np.asarray(1 / counts[classes])
    if values.ndim != 2 or not np.isin(values, (0, 1)).all():
        raise ValueError("labels must be one class for each row, or a matrix of 0 and 1")
    member = np.column_stack([values > 0, ~values.any(axis=1)])
    return np.asarray((member / member.sum(axis=0).clip(min=1)).max(axis=1))


def mixing_weights(
    datasets: Sequence[Sized], weights: ArrayLike | None = None, *, temperature: float | None = None
) -> NDArray[np.float64]:
    """A `Mixture`'s proportions as a weight for each row, to multiply by other weights.

    Like any weights, these draw with replacement. To mix datasets and no more, use `Mixture` itself.
    """
    mixture = Mixture(datasets, weights, temperature=temperature)
    return np.repeat(mixture.weights / mixture.sizes, mixture.sizes)


def check_whole(least: int, **values: Any) -> None:
    """Raises a ValueError that names the keyword, unless each value is None or an integer >= `least`."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | np.integer) and value >= least):
            raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")


def checked_sides(lengths: ArrayLike, rows: int) -> Indices:
    """The lengths as an array of shape (rows, sides).

    A "side" is one of the sequences in a row. A text to classify has one, and a translation pair has two.
    """
    try:
        values = np.asarray(lengths)
    except ValueError:
        raise ValueError("every row needs the same number of lengths") from None
    if values.ndim not in (1, 2) or len(values) != rows:
        raise ValueError(f"lengths has shape {values.shape}, but the dataset has {rows} rows")
    if values.dtype.kind not in "iuf" or not 0 <= values.min(initial=0) <= values.max(initial=0) < np.inf:
        raise ValueError("lengths must be finite numbers, and not negative")
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError("lengths must be whole numbers, such as tokens or frames")
    # What nobody can change needs no copy, so lengths in a mapped file take no memory.
    return values.reshape(rows, -1).astype(np.int64, copy=values.flags.writeable)


def checked_lengths(lengths: ArrayLike, rows: int) -> Indices:
    """One length a row: the largest, where it has several, and at least 1, since no row is free."""
    return longest_sides(checked_sides(lengths, rows))


def longest_sides(sides: Indices) -> Indices:
    """As `checked_lengths`, of what `checked_sides` has given."""
    # Where nothing changes, nothing is copied, so `np.broadcast_to` serves any number of rows of one length.
    return sides[:, 0] if sides.shape[1] == 1 and sides.min(initial=1) else sides.max(axis=1, initial=1)


def checked_weights(weights: ArrayLike, count: int, of: str = "row") -> NDArray[np.float64]:
    """The `count` weights, scaled so that the largest is 1, which keeps their sum finite.

    `of` says what is weighted, for error messages.
    """
    values = np.asarray(weights, dtype=np.float64)
    if values.shape != (count,):
        raise ValueError(f"weights has shape {values.shape}, but there are {count} {of}s")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(
            f"{of} {bad[0]} has weight {values[bad[0]]}; weights must be finite and not negative"
        )
    if not values.any():
        raise ValueError("every weight is zero, so no row can be drawn")
    return values / values.max()


def fingerprint(array: NDArray[Any] | None) -> str | None:
    """A short hash that stands for an array in a saved state."""
    if array is None:
        return None
    digest = hashlib.sha256()
    for start in range(0, len(array), _HASHED_ROWS):
        digest.update(np.ascontiguousarray(array[start : start + _HASHED_ROWS]).data)
    return digest.hexdigest()[:16]


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides and rounds up, without the rounding errors of a float."""
    return -(-dividend // divisor)
