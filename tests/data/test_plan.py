from itertools import combinations, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.data import Cutter, Draws, Plan


@st.composite
def plans(draw):
    min_rows = draw(st.integers(1, 2))
    rows = draw(st.integers(min_rows, 30) | st.integers(min_rows, 900))
    lengths = np.random.default_rng(draw(st.integers(0, 99))).integers(1, 30, rows)
    size = draw(st.sampled_from([("global_batch", min_rows, 40), ("max_tokens", 30 * min_rows, 300)]))
    return Plan(
        rows,
        **{size[0]: draw(st.integers(*size[1:]))},
        seed=draw(st.integers(0, 2**63 - 1)),
        shuffle=draw(st.booleans()),
        lengths=lengths,
        group_by_length=draw(st.booleans()),
        min_rows=min_rows,
    )


def listed(steps):
    return [step.rows.tolist() for step in steps]


@settings(max_examples=300)
@given(plans(), st.integers(0, 5))
def test_an_epoch_holds_each_row_once_in_steps_of_the_right_size(plan, number):
    steps = listed(plan.epoch(number).steps())
    assert len(steps) == len(plan.epoch(number))
    assert sorted(row for rows in steps for row in rows) == list(range(plan.rows))
    assert min(map(len, steps)) >= plan.min_rows
    if plan.global_batch:
        assert sum(len(rows) != plan.global_batch for rows in steps) <= 1
        assert max(map(len, steps)) < plan.global_batch + plan.min_rows
    else:
        # Only a tail too short to be a step may overfill one.
        assert all(
            plan.lengths[rows[: len(rows) - plan.min_rows + 1]].sum() <= plan.max_tokens for rows in steps
        )


@given(plans(), st.data())
def test_going_on_from_any_position_gives_the_same_steps(plan, data):
    length = len(plan.epoch(0))
    consumed = data.draw(st.integers(0, length))
    assert listed(islice(plan.steps(0, consumed), length)) == listed(
        islice(plan.steps(), consumed, consumed + length)
    )


@settings(max_examples=200)
@given(plans(), st.integers(1, 12), st.integers(1, 9))
def test_a_pinned_cut_is_the_same_on_any_hardware(plan, count, world_size):
    for step in islice(plan.steps(), 4):
        parts = Cutter(plan.lengths, count, min_rows=plan.min_rows).cut(step)
        assert listed(parts) == listed(
            Cutter(plan.lengths, count, world_size, 3, 40, plan.min_rows).cut(step)
        )
        assert len(parts) == min(count, len(step) // plan.min_rows)
        assert min(map(len, parts)) >= plan.min_rows
        assert sorted(row for rows in listed(parts) for row in rows) == sorted(step.rows)


@settings(max_examples=200)
@given(plans(), st.integers(1, 6), st.none() | st.integers(1, 9), st.none() | st.integers(30, 200))
def test_a_free_cut_respects_the_device_limits(plan, world_size, rows, tokens):
    for step in islice(plan.steps(), 4):
        sides = np.stack([plan.lengths, plan.lengths % 7], axis=1)
        parts = Cutter(sides, None, world_size, rows, tokens).cut(step)
        assert len(parts) % world_size == 0 or len(parts) == len(step)
        assert sorted(row for part in listed(parts) for row in part) == sorted(step.rows)
        assert all(len(part) <= (rows or len(step)) for part in parts)
        assert all(len(part) * plan.lengths[part.rows].max() <= (tokens or np.inf) for part in parts)


@pytest.mark.parametrize(
    ("world_size", "device_batch", "count"), [(1, None, 1), (3, None, 3), (1, 8, 4), (3, 8, 6), (2, 16, 2)]
)
def test_a_free_cut_has_the_fewest_micro_batches(world_size, device_batch, count):
    step = next(Plan(100, global_batch=32).steps())
    assert len(Cutter(np.arange(1, 101), None, world_size, device_batch).cut(step)) == count


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=4, max_size=10),
    st.integers(2, 4),
    st.integers(1, 2),
)
def test_no_other_cut_has_a_cheaper_costliest_part(pairs, count, width):
    sides, rows = np.array(pairs)[:, :width], np.arange(len(pairs))
    parts = [part.rows for part in Cutter(sides, count).cut(Draws(0, rows, rows))]
    falling = np.concatenate(parts)
    assert (np.diff(sides[falling].max(axis=1)) <= 0).all()

    def costliest(parts):
        return max(len(part) * sides[part].max(axis=0).sum() for part in parts)

    others = (np.split(falling, bounds) for bounds in combinations(range(1, len(pairs)), count - 1))
    assert costliest(parts) == min(map(costliest, others))


def test_grouping_saves_padding_and_keeps_the_steps_in_random_order():
    lengths = np.random.default_rng(0).integers(1, 100, 10_001)
    steps = listed(Plan(10_001, global_batch=20, lengths=lengths, group_by_length=True).epoch(0).steps())
    assert lengths.sum() / sum(len(rows) * lengths[rows].max() for rows in steps) > 0.98
    assert (
        abs(np.corrcoef(np.arange(len(steps)) % 100, [lengths[rows].mean() for rows in steps])[0, 1]) < 0.15
    )


def test_drop_last_leaves_out_other_rows_each_epoch():
    plan = Plan(23, global_batch=5, drop_last=True)
    epochs = [listed(plan.epoch(number).steps()) for number in range(6)]
    assert all([len(rows) for rows in steps] == [5] * 4 for steps in epochs)
    assert {row for steps in epochs for rows in steps for row in rows} == set(range(23))


def test_a_billion_rows_are_entered_anywhere():
    epoch = Plan(10**9, global_batch=256).epoch(3)
    assert len(epoch) == 3_906_250
    assert next(epoch.steps(3_000_000)).positions.tolist() == list(range(768_000_000, 768_000_256))


@given(st.integers(0, 50))
def test_a_token_budget_leaves_no_tiny_step(seed):
    lengths = np.random.default_rng(seed).integers(1, 20, 500)
    plan = Plan(500, max_tokens=400, lengths=lengths, group_by_length=True, seed=seed)
    assert min(lengths[rows].sum() for rows in listed(plan.epoch(0).steps())) > 400 / 2 - 2 * 20


def test_both_sides_of_pairs_are_padded_little():
    chance = np.random.default_rng(0)
    sides = chance.integers(10, 30, (20_000, 1)) + chance.integers(0, 8, (20_000, 2))
    plan = Plan(20_000, max_tokens=2000, lengths=sides, group_by_length=True)
    parts = [part.rows for step in plan.epoch(0).steps() for part in Cutter(sides, 8).cut(step)]
    assert (sides.sum(axis=0) / sum(len(rows) * sides[rows].max(axis=0) for rows in parts)).min() > 0.98


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": 0}, "empty"),
        ({"global_batch": None}, "either global_batch or max_tokens"),
        ({"global_batch": 0}, "from 1 up"),
        ({"global_batch": 1.5}, "whole number"),
        ({"global_batch": None, "max_tokens": 5}, "lengths"),
        ({"global_batch": None, "max_tokens": 5, "lengths": [1, 9, 2]}, "row 1 has 9 tokens"),
        ({"lengths": [1, 2]}, "3 rows"),
        ({"lengths": [1, -2, 3]}, "negative"),
        ({"weights": [1, 2]}, "3 rows"),
        ({"weights": [1, -1, 1]}, "row 1"),
        ({"weights": [1, 1, np.nan]}, "row 2"),
        ({"weights": [0, 0, 0]}, "zero"),
        ({"global_batch": 4, "drop_last": True}, "leaves nothing"),
        ({"rows": 1, "min_rows": 2}, "at least 2 rows"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Plan(**{"rows": 3, "global_batch": 2} | arguments)
