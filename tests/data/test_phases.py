from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import Augmented, Sized, flat, simulated, steps_of

from common.data import Phase, Plan, make_loader


def described(steps):
    return [(step.epoch, step.size, step.rows.tolist(), step.positions.tolist()) for step in steps]


@st.composite
def phased(draw):
    """Phases that begin at any step: at an epoch's edge, inside a window, or several in one window."""
    rows, grouped = draw(st.integers(1, 30) | st.integers(200, 900)), draw(st.booleans())
    starts = sorted(draw(st.sets(st.integers(0, 12) | st.integers(0, 500), min_size=1, max_size=4)))
    sizes = st.fixed_dictionaries({"global_batch": st.integers(1, 9)}) | st.fixed_dictionaries(
        {"max_tokens": st.integers(9, 40)}
    )
    phases = [Phase(step=start, size=start, **draw(sizes)) for start in starts]
    return {
        "rows": rows,
        "lengths": np.arange(rows) % 9 + 1,
        "group_by_length": grouped,
        "phases": phases,
        **draw(sizes),
    }


@settings(max_examples=150)
@given(phased(), st.data())
def test_phases_by_step_begin_on_time_keep_each_row_once_and_resume(arguments, data):
    plan = Plan(**arguments)
    epochs = [list(plan.epoch(number).steps()) for number in range(3)]
    for number, steps in enumerate(epochs):
        assert sorted(flat(step.rows for step in steps)) == list(range(plan.rows))
        assert len(plan.epoch(number)) == len(steps)
    for done, step in enumerate(flat(epochs)):
        phase = next((phase for phase in reversed(arguments["phases"]) if phase.step <= done), None)
        assert step.size == (phase and phase.size)
        assert len(step) <= ((phase or plan).global_batch or np.inf)
        assert plan.lengths[step.rows].sum() <= ((phase or plan).max_tokens or np.inf)
    epoch = data.draw(st.integers(0, 2))
    consumed = data.draw(st.integers(0, len(epochs[epoch])))
    assert described(Plan(**arguments).epoch(epoch).steps(consumed)) == described(epochs[epoch][consumed:])


def test_phases_by_epoch_change_batch_size_and_subset():
    phases = [Phase(epoch=1, global_batch=4, size=(8, 6), subset=[1, 3, 5, 7, 9]), Phase(epoch=3, size=16)]
    loaders = simulated(Sized(12), 3, global_batch=6, phases=phases)
    epochs = [steps_of(loaders) for _ in range(4)]
    assert [list(map(len, steps)) for steps in epochs] == [[6, 6], [4, 1], [4, 1], [6, 6]]
    assert sorted(flat(epochs[0])) == list(range(12))
    assert sorted(flat(epochs[2])) == [(row, (8, 6)) for row in (1, 3, 5, 7, 9)]
    assert sorted(flat(epochs[3])) == [(row, 16) for row in range(12)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_short_cycle_changes_batch_and_size_each_step(drop_last):
    turn = [(8, 112), (4, 158), (2, 224)]
    plan = Plan(40_001, phases=[Phase(epoch=0, cycle=turn)], drop_last=drop_last)
    steps = list(plan.epoch(0).steps())
    assert [(len(step), step.size) for step in steps] == turn * 2857 + [(3, 112)] * (not drop_last)
    assert len(plan.epoch(0)) == len(steps) and plan.epoch(0).dropped == 3 * drop_last
    assert len(set(flat(step.rows for step in steps))) == 40_001 - 3 * drop_last
    assert described(plan.epoch(0).steps(5000)) == described(steps[5000:])


def test_a_loader_resumes_inside_a_phase_and_refuses_other_phases():
    def loaders(world_size, size=64):
        return simulated(
            Sized(30), world_size, global_batch=4, phases=[Phase(step=3, global_batch=5, size=size)]
        )

    whole, stopped, resumed = steps_of(loaders(1)), loaders(3), loaders(2)
    seen = steps_of(stopped, 4)
    assert stopped[0].size == 64
    for loader in resumed:
        loader.load_state_dict(stopped[0].state_dict())
    assert seen + steps_of(resumed) == whole
    with pytest.raises(ValueError, match="phases was"):
        loaders(1, size=65)[0].load_state_dict(stopped[0].state_dict())


def test_repeats_share_a_step_and_are_augmented_apart():
    steps = steps_of(simulated(Augmented(24), 2, global_batch=6, repeats=3))
    assert len(steps) == 4
    assert all(sorted(Counter(item[0] for item in step).values()) == [3, 3] for step in steps)
    assert len({item[0] for item in flat(steps)}) == 8 and len(set(flat(steps))) == 24


def test_a_share_stays_the_same_rows_and_a_short_epoch_does_not():
    def epochs(**options):
        loader = make_loader(range(100), 7, collate_fn=list, **options)
        return [set(flat(loader)) for _ in range(2)]

    small, large, short = epochs(subset=0.2), epochs(subset=0.5), epochs(epoch_size=20)
    assert len(small[0]) == 20 and small[0] == small[1] < large[0]
    assert epochs(epoch_size=20, shuffle=False) == [set(range(20)), set(range(20, 40))]
    assert len(short[0]) == 20 and short[0] != short[1]


def test_a_long_epoch_goes_round_in_new_orders():
    rows = flat(step.rows.tolist() for step in Plan(20, global_batch=7, epoch_size=40).epoch(0).steps())
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20)) and rows[:20] != rows[20:]


def test_a_later_phases_budget_is_checked_before_the_first_step():
    with pytest.raises(ValueError, match="row 1 has 9 tokens"):
        Plan(3, global_batch=2, lengths=[1, 9, 2], phases=[Phase(epoch=50, max_tokens=8)])
    assert len(next(Plan(3, max_tokens=8, lengths=[1, 9, 2], subset=[0, 2]).steps())) == 2


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{}], "either an epoch or a step"),
        ([{"epoch": 2}, {"epoch": 1}], "later than"),
        ([{"epoch": 1}, {"step": 5}], "all at a step"),
        ([{"step": 5, "subset": 0.5}], "needs epoch="),
        ([{"epoch": 1, "global_batch": 2, "max_tokens": 5}], "only one"),
        ([{"epoch": 1, "cycle": [(0, 5)]}], "from 1 up"),
    ],
)
def test_bad_phases_are_named(phases, message):
    with pytest.raises(ValueError, match=message):
        Plan(9, global_batch=2, phases=[Phase(**phase) for phase in phases])
