from collections import Counter

import numpy as np
import pytest
from scipy import stats

from common.data import Plan, Purpose, key
from common.data.order import keys, permute


def permutation(size, seed, epoch=0):
    return permute(np.arange(size), size, key(seed, Purpose.ORDER, epoch))


@pytest.mark.parametrize("power", range(1, 19))
def test_is_a_bijection_at_and_around_powers_of_two(power):
    for size in (2**power - 1, 2**power, 2**power + 1):
        assert np.array_equal(np.sort(permutation(size, power)), np.arange(size))


def test_any_positions_can_be_asked_for_alone():
    positions = np.array([9999, 0, 17])
    assert np.array_equal(
        permute(positions, 10_000, key(3, Purpose.ORDER)), permutation(10_000, 3)[positions]
    )
    rows = permute(np.arange(10**12 - 1000, 10**12), 10**12, 5)
    assert len(set(rows)) == 1000 and 0 <= rows.min() < 10**10 and 10**12 - 10**10 < rows.max() < 10**12


def test_seeds_and_epochs_do_not_overlap():
    orders = {tuple(permutation(50, seed, epoch)) for seed in range(20) for epoch in range(20)}
    assert len(orders) == 400
    grid = [
        key(s, purpose, e, p) for s in range(8) for purpose in Purpose for e in range(8) for p in range(8)
    ]
    assert len(set(grid)) == len(grid)


@pytest.mark.parametrize(("size", "count"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_small_permutation_is_equally_likely(size, count):
    seen = Counter(tuple(permutation(size, seed)) for seed in range(6000))
    assert len(seen) == count
    assert stats.chisquare(list(seen.values())).pvalue > 0.001


@pytest.mark.parametrize("size", [37, 4097, 8192, 10_007])
def test_neighbouring_positions_are_jointly_uniform(size):
    pairs = np.array([permute(np.array([0, 1]), size, key(seed, Purpose.ORDER)) for seed in range(3000)])
    for values, span in ((pairs[:, 0], size), ((pairs[:, 1] - pairs[:, 0]) % size - 1, size - 1)):
        for bin_of in (lambda v, span=span: v * 8 // span, lambda v: v % 8):
            expected = np.bincount(bin_of(np.arange(span))) * len(values) / span
            assert stats.chisquare(np.bincount(bin_of(values), minlength=8), expected).pvalue > 0.001


def test_class_sorted_data_gives_mixed_steps():
    first_half = [(step.rows < 50_000).sum() for step in Plan(100_000, global_batch=100).epoch(0).steps()]
    assert np.std(first_half) == pytest.approx(5, rel=0.1)


def test_the_order_of_stored_runs_never_changes():
    assert key(1, Purpose.ROW, 2, 3) == 13038003623558956558
    assert keys(7, np.array([0, 5])).tolist() == [7191089600892374487, 4601199455465548305]
    assert permutation(10, 0).tolist() == [3, 4, 0, 9, 7, 2, 1, 8, 5, 6]
    assert permutation(100_000, 0)[:4].tolist() == [68959, 10624, 91735, 13646]
