import hashlib
import tracemalloc

import numpy as np
import pytest
from rows import flat, simulated, steps_of

from common.data import DistributedWeightedRandomSampler, Mixture, Phase, Plan, make_loader, mixing_weights


def drawn(sizes, epochs, weights=None, temperature=None, **options):
    mixture = Mixture(list(map(range, sizes)), weights, temperature=temperature)
    plan = Plan(sum(sizes), global_batch=64, weights=mixture, **options)
    return [np.concatenate([step.rows for step in plan.epoch(number).steps()]) for number in range(epochs)]


@pytest.mark.parametrize(
    ("sizes", "weights", "options"),
    [
        ([9000, 1000], [1, 1], {}),
        ([1, 7, 5000, 3, 40], [0.1, 3, 1, 0, 0.003], {}),
        ([300, 20, 9], [2, 1, 0], {"epoch_size": 77}),
        ([300, 20], [2, 1], {"epoch_size": 2500}),
        ([300, 21], [2, 1], {"repeats": 4}),
    ],
)
def test_each_dataset_has_its_share_and_is_used_up_before_a_row_comes_again(sizes, weights, options):
    epochs = [each[:: options.get("repeats", 1)] for each in drawn(sizes, 12, weights, **options)]
    rows = np.concatenate(epochs)
    for end, size, weight in zip(np.cumsum(sizes), sizes, weights, strict=True):
        is_its = (end - size <= rows) & (rows < end)
        so_far = np.cumsum(is_its.reshape(12, -1).sum(axis=1))
        assert so_far == pytest.approx(np.arange(1, 13) * len(epochs[0]) * weight / sum(weights), abs=1)
        assert is_its.any() == bool(weight)
        laps = np.split(rows[is_its], range(size, is_its.sum(), size))
        assert all(len(set(lap)) == len(lap) for lap in laps)
        if size >= 20 and len(laps) > 2:
            assert len({tuple(lap) for lap in laps}) == len(laps)


def test_at_the_sizes_own_proportions_every_epoch_has_each_row_once():
    for rows in drawn([7001, 2996, 3], 3, temperature=1):
        assert sorted(rows) == list(range(10_000))


def test_the_datasets_take_turns_at_random_and_by_the_seed():
    one, other = (drawn([4096, 4096], 1, [1, 1], seed=seed)[0] for seed in (0, 1))
    first = one < 4096
    # With turns in a fixed order, a sampler would give each of two ranks one dataset.
    for part in (first[::2], first[:300], first[1:] == first[:-1], first == (other < 4096)):
        assert part.mean() == pytest.approx(0.5, abs=0.08)
    assert (one[first] == one[~first] - 4096).mean() < 0.01


def test_every_view_and_world_size_has_the_same_rows_and_a_resume_goes_on():
    mixture = Mixture([range(2000), range(100)], [1, 1])
    steps = steps_of(simulated(range(2100), 3, global_batch=100, weights=mixture))
    sampler = DistributedWeightedRandomSampler(range(2100), mixture)
    first, second = list(sampler), list(sampler)
    assert list(map(sorted, steps)) == np.sort(np.reshape(first, (-1, 100))).tolist()
    loader = make_loader(range(2100), 100, weights=mixture, collate_fn=list)
    loader.load_state_dict(loader.state_dict() | {"epoch": 1, "consumed": 11})
    assert flat(loader) == second[1100:]


def test_a_state_of_another_mixture_is_refused():
    parts = [range(20), range(10)]
    state = make_loader(range(30), 4, weights=Mixture(parts, [1, 2])).state_dict()
    make_loader(range(30), 4, weights=Mixture(parts, [2, 4])).load_state_dict(state)
    for other in (Mixture(parts, [2, 1]), Mixture(parts[::-1], [1, 2]), mixing_weights(parts, [1, 2])):
        with pytest.raises(ValueError, match="weights was"):
            make_loader(range(30), 4, weights=other).load_state_dict(state)


def test_memory_does_not_grow_with_the_rows():
    def peak(rows):
        tracemalloc.start()
        plan = Plan(3 * rows, global_batch=64, weights=Mixture([range(rows), range(2 * rows)], [1, 3]))
        step = next(plan.steps(1000, len(plan.epoch(1000)) // 2))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert plan.identity and len(set(step.rows)) == 64 and 0 < (step.rows < rows).sum() < 32
        return most

    # Any plan keeps one number for each 16,384 rows.
    assert peak(10**8) < 1.5 * peak(10**5)


def test_rows_of_one_length_take_no_memory_and_are_known_as_if_listed():
    rows = 2**22
    tracemalloc.start()
    plan = Plan(rows, max_tokens=640, lengths=np.broadcast_to(64, rows))
    assert len(next(plan.steps())) == 10 and plan.identity and tracemalloc.get_traced_memory()[1] < rows / 2
    tracemalloc.stop()
    assert plan.identity["lengths"] == hashlib.sha256(np.full(rows, 64)).hexdigest()[:16]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (11, {}, "have 10 rows, but the dataset has 11"),
        (10, {"subset": 0.5}, "takes no subset"),
        (10, {"phases": [Phase(epoch=1, epoch_size=5)]}, "goes on from epoch to epoch"),
    ],
)
def test_what_would_break_a_mixture_is_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        make_loader(range(rows), 2, weights=Mixture([range(9), range(1)], [1, 1]), **options)
