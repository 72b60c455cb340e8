import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rows import Augmented
from torch.nn.parallel import DistributedDataParallel

from common.data import make_loader
from support import on_ranks


def simulated(dataset, world_size, **options):
    return [
        make_loader(dataset, rank=rank, world_size=world_size, collate_fn=list, **options)
        for rank in range(world_size)
    ]


def steps_of(loaders, limit=None):
    """One pass of all ranks: the items of each step, without fillers."""
    passes = [[batch if loader.weight else [] for batch in islice(loader, limit)] for loader in loaders]
    return [sorted(item for batch in step for item in batch) for step in zip(*passes, strict=True)]


@given(st.integers(1, 40), st.integers(1, 12), st.integers(2, 7), st.booleans())
def test_steps_and_augmentation_are_the_same_on_any_world_size(size, batch, world_size, by_tokens):
    options = (
        {"max_tokens": batch + 5, "lengths": np.arange(size) % 6 + 1}
        if by_tokens
        else {"global_batch": batch}
    )
    alone, many = (simulated(Augmented(size), ranks, **options) for ranks in (1, world_size))
    for _ in range(2):
        promised = {len(loader) for loader in alone + many}
        steps = steps_of(many)
        assert steps == steps_of(alone)
        assert promised == {len(steps)}
        assert sorted(item[0] for step in steps for item in step) == list(range(size))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [(1, "fork", False), (4, "fork", False), (2, "fork", True), (1, "spawn", False), (1, "spawn", True)],
)
def test_workers_change_nothing_and_passes_differ(workers, context, persistent):
    options = {"workers": workers, "multiprocessing_context": context, "persistent_workers": persistent}
    plain, parallel = (make_loader(Augmented(30), 4, collate_fn=list, **more) for more in ({}, options))
    first, second = list(parallel), list(parallel)
    assert [first, second] == [list(plain), list(plain)]
    assert [item[0] for batch in first for item in batch] != [item[0] for batch in second for item in batch]


def test_augmentation_differs_between_epochs_draws_and_generators():
    loader = make_loader(Augmented(10), 5, weights=[1] + [0] * 9, collate_fn=list)
    items = [item for _ in range(3) for batch in loader for item in batch]
    assert {item[0] for item in items} == {0}
    assert len({number for item in items for number in item[1:]}) == 90
    assert abs(np.corrcoef(np.array(items)[:, 1:].T) - np.eye(3)).max() < 0.6


def test_loading_leaves_the_callers_generators_alone():
    def numbers(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        between()
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert numbers(lambda: list(make_loader(Augmented(9), 2))) == numbers(lambda: None)


@given(st.integers(0, 20), st.integers(1, 5), st.integers(1, 5))
def test_a_state_resumes_on_any_world_size(stop, before, after):
    whole = simulated(Augmented(20), 1, global_batch=3)
    expected = [step for _ in range(3) for step in steps_of(whole)]
    stopped = simulated(Augmented(20), before, global_batch=3)
    seen = [step for _ in range(stop // 7) for step in steps_of(stopped)] + steps_of(stopped, stop % 7)
    (state,) = {json.dumps(loader.state_dict()) for loader in stopped}
    resumed = simulated(Augmented(20), after, global_batch=3)
    for loader in resumed:
        loader.load_state_dict(json.loads(state))
    assert len(resumed[0]) == 7 - stop % 7
    while resumed[0].epoch < 3:
        seen += steps_of(resumed)
    assert seen == expected


def test_prefetched_batches_do_not_count_and_a_look_costs_no_data():
    loader = make_loader(range(40), 4, workers=2)
    looked_at = list(islice(loader, 3))
    assert loader.state_dict()["steps"] == 3
    assert torch.equal(torch.cat(list(loader)[:3]), torch.cat(looked_at))


def test_a_state_from_other_data_is_refused():
    with pytest.raises(ValueError, match="rows was 10, is 11"):
        make_loader(range(11), 2).load_state_dict(make_loader(range(10), 2).state_dict())


def gradients_in_own_loop(world):
    torch.manual_seed(0)
    data, layer = torch.randn(12, 3), torch.nn.Linear(3, 1)
    model = DistributedDataParallel(layer) if world.size > 1 else layer
    loader, gradients = make_loader(data, 5), []
    for batch in loader:
        layer.zero_grad()
        (model(batch).square().mean() * loader.weight).backward()
        gradients.append(layer.weight.grad.tolist())
    return gradients


def test_the_weight_makes_ddps_gradient_the_whole_steps():
    torch.testing.assert_close(
        on_ranks(3, gradients_in_own_loop)[2], on_ranks(1, gradients_in_own_loop)[0], atol=1e-6, rtol=0
    )


def gathered(world):
    loaders = [make_loader(range(size), 4, train=False) for size in (1, 2, 13)]
    return [loader.gather([batch * 2 for batch in loader]).tolist() for loader in loaders]


def test_gather_returns_each_row_once_in_order():
    assert on_ranks(3, gathered) == [[list(range(0, 2 * size, 2)) for size in (1, 2, 13)]] * 3
