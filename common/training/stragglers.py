"""Names a rank that keeps the others waiting for long."""

import logging
from collections.abc import Sequence

import numpy as np

log = logging.getLogger(__name__)

_LEAST_SECONDS, _LEAST_STEPS = 60, 20
"""A window this long evens out slow starts and costly steps."""
_SLOWER = 1.25


class Stragglers:
    """Compares the ranks by their time for one micro-batch, since some may be given more than others."""

    def __init__(self, hosts: Sequence[str]) -> None:
        """`hosts` has each rank's."""
        self._hosts, self._named = hosts, set[int]()
        self._seconds, self._micro_batches = np.zeros((2, len(hosts)))
        self._steps = self._last_count = 0

    def step(self, micro_batches: int, rank_seconds: Sequence[float]) -> None:
        """Takes this step's number of micro-batches, and the times of the step before, which come with it."""
        count, self._last_count = self._last_count, micro_batches
        if not count or not rank_seconds:
            return
        ranks = len(self._hosts)
        self._seconds += rank_seconds
        self._micro_batches += np.bincount(np.arange(count) % ranks, minlength=ranks)
        self._steps += 1
        if self._steps >= _LEAST_STEPS and self._seconds.max() >= _LEAST_SECONDS:
            self._name_the_slowest()
            self._seconds[:] = self._micro_batches[:] = self._steps = 0

    def _name_the_slowest(self) -> None:
        working = np.flatnonzero(self._micro_batches).tolist()
        paces = {rank: self._seconds[rank] / self._micro_batches[rank] for rank in working}
        slowest = max(paces, key=paces.__getitem__)
        others = [pace for rank, pace in paces.items() if rank != slowest]
        if others and slowest not in self._named and (ratio := paces[slowest] / np.median(others)) > _SLOWER:
            self._named.add(slowest)
            log.warning(
                "rank %d on %s holds the others up: in the last %d steps it took %.1f times as long for a"
                " micro-batch. Look for a throttled or shared GPU, busy cores or a slow disk there.",
                slowest,
                self._hosts[slowest],
                self._steps,
                ratio,
            )
