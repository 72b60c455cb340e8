from collections import Counter

import numpy as np
import pytest
from rows import flat, simulated, steps_of
from scipy import stats

from common.data import DistributedWeightedRandomSampler, Plan, class_balanced_weights, mixing_weights

HALF_ON_ONE = [0, 500] + [1] * 500 + [0] * 498


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_draws_follow_the_weights_on_any_world_size(world_size):
    samplers = [
        DistributedWeightedRandomSampler(
            range(1000), HALF_ON_ONE, 24_000 // world_size, num_replicas=world_size, rank=r
        )
        for r in range(world_size)
    ]
    drawn = flat(zip(*samplers, strict=True))
    assert drawn == list(DistributedWeightedRandomSampler(range(1000), HALF_ON_ONE, 24_000))
    counts = np.bincount(drawn, minlength=1000)
    assert counts[1] / 24_000 == pytest.approx(0.5, abs=0.01)
    assert counts[0] == counts[502:].sum() == 0


def test_the_loader_and_the_sampler_show_one_draw():
    steps = steps_of(simulated(range(1000), 3, global_batch=10, weights=HALF_ON_ONE, seed=4))
    drawn = list(DistributedWeightedRandomSampler(range(1000), HALF_ON_ONE, seed=4))
    assert steps == [sorted(drawn[start : start + 10]) for start in range(0, 1000, 10)]


def test_weights_hold_past_two_to_the_24_rows():
    weights = np.ones(2**24 + 1000)
    weights[-1], weights[::2] = 2**23, 0
    drawn = np.array(list(DistributedWeightedRandomSampler(weights, weights, 20_000)))
    assert (drawn == len(weights) - 1).mean() == pytest.approx(0.5, abs=0.02)
    assert (drawn % 2).all()


def test_without_replacement_equals_drawing_one_by_one():
    plan = Plan(4, global_batch=2, weights=[1, 2, 0, 5], replacement=False, epoch_size=2)
    seen = Counter(tuple(next(plan.epoch(number).steps()).rows.tolist()) for number in range(4000))
    weight = {0: 1, 1: 2, 3: 5}
    expected = {(a, b): weight[a] / 8 * weight[b] / (8 - weight[a]) for a in weight for b in weight if a != b}
    assert seen.keys() == expected.keys()
    assert (
        stats.chisquare([seen[pair] for pair in expected], [4000 * p for p in expected.values()]).pvalue
        > 0.001
    )


def test_without_replacement_no_row_comes_twice_on_any_rank():
    steps = steps_of(simulated(range(1000), 4, global_batch=16, weights=HALF_ON_ONE, replacement=False))
    assert sorted(flat(steps)) == list(range(1, 502))


def test_class_balanced_weights():
    assert class_balanced_weights([[0], [2], [1], [2]]).tolist() == [1, 0.5, 1, 0.5]
    assert class_balanced_weights(["a", "b", "a", "a"]).tolist() == [1 / 3, 1, 1 / 3, 1 / 3]
    assert class_balanced_weights([[1, 0], [1, 1], [0, 0], [0, 0]]).tolist() == [0.5, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("how", "share"), [({"weights": [1, 3]}, 0.25), ({"temperature": 1}, 0.9), ({"temperature": 2}, 0.75)]
)
def test_mixing_gives_each_dataset_its_share(how, share):
    weights = mixing_weights([range(900), range(100)], **how)
    assert weights[:900].sum() / weights.sum() == pytest.approx(share)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({}, "either"),
        ({"weights": [1]}, "2 datasets"),
        ({"weights": [1, -1]}, "dataset 1"),
        ({"temperature": 0}, "above"),
    ],
)
def test_bad_mixes_are_named(how, message):
    with pytest.raises(ValueError, match=message):
        mixing_weights([range(9), range(1)], **how)
