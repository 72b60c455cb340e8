import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rows import Augmented, KnowsEpoch, flat, simulated, steps_of
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from common.data import make_loader
from common.world import World
from support import on_ranks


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
    assert loader.state_dict()["consumed"] == 3
    assert torch.equal(torch.cat(list(loader)[:3]), torch.cat(looked_at))


def test_a_state_from_other_data_is_refused():
    with pytest.raises(ValueError, match="rows was 10, is 11"):
        make_loader(range(11), 2).load_state_dict(make_loader(range(10), 2).state_dict())


def test_a_fingerprint_tells_data_of_one_size_apart():
    state = make_loader(range(10), 2, fingerprint="old").state_dict()
    with pytest.raises(ValueError, match="fingerprint was old, is new"):
        make_loader(range(10), 2, fingerprint="new").load_state_dict(state)


def test_a_loop_that_stops_at_len_has_finished_its_pass():
    loader = make_loader(range(9), 2)
    first, second = ([batch.tolist() for batch in islice(loader, len(loader))] for _ in range(2))
    assert loader.epoch == 2 and first != second
    single = make_loader(range(2), 2)
    next(iter(single))
    assert single.epoch == 0


def test_set_epoch_chooses_the_order_and_keeps_a_loaded_position():
    loader, other = (make_loader(range(20), 2, collate_fn=list) for _ in range(2))
    second = [list(loader), list(loader)][1]
    other.sampler.set_epoch(1)
    assert list(islice(other, 3)) == second[:3]
    loader.load_state_dict(other.state_dict())
    loader.set_epoch(1)
    assert list(loader) == second[3:]


def test_the_epoch_reaches_the_dataset_in_persistent_workers():
    dataset = torch.utils.data.Subset(KnowsEpoch(4), [0, 1])
    loader = make_loader(dataset, 2, collate_fn=list, workers=1, persistent_workers=True)
    assert [flat(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


def test_a_look_during_a_pass_disturbs_no_count():
    loader = make_loader(range(20), 2)
    for step, _ in enumerate(loader, 1):
        assert loader.state_dict()["consumed"] == step
        next(iter(loader))
    assert loader.epoch == 1


def test_the_last_step_of_a_resumed_pass_ends_it():
    loader = make_loader(range(20), 2)
    loader.load_state_dict(loader.state_dict() | {"consumed": 9})
    assert (len(list(islice(loader, len(loader)))), loader.epoch) == (1, 1)


def test_gather_takes_collated_strings():
    loader = make_loader([(row, f"name {row}") for row in range(5)], 2, train=False)
    assert loader.gather([names for _, names in loader]) == [f"name {row}" for row in range(5)]


def test_dropped_rows_are_counted():
    loader = make_loader(range(23), 5, drop_last=True)
    assert (len(list(loader)), loader.dropped) == (4, 3)


def gradients_in_own_loop(options, by_tokens, world):
    torch.manual_seed(0)
    data, layer = torch.randn(12, 3), torch.nn.Linear(3, 1)
    tokens = torch.arange(12) % 5 + 1
    model = DistributedDataParallel(layer) if world.size > 1 else layer
    lengths = torch.stack([tokens.flip(0), tokens], 1)
    loader = make_loader(TensorDataset(data, tokens), 5, lengths=lengths, group_by_length=False, **options)
    gradients = []
    for values, counts in loader:
        losses = model(values).square()[:, 0]
        if by_tokens:
            ((losses * counts).sum() / counts.sum() * loader.token_weight).backward()
        else:
            (losses.mean() * loader.weight).backward()
        if loader.ends_step:
            gradients.append(layer.weight.grad.tolist())
            layer.zero_grad()
    return gradients


@pytest.mark.parametrize("by_tokens", [False, True])
@pytest.mark.parametrize("options", [{}, {"device_batch": 1}, {"micro_batches": 4}, {"device_tokens": 6}])
def test_the_weight_makes_ddps_gradient_the_whole_steps(options, by_tokens):
    whole = gradients_in_own_loop({}, by_tokens, World(torch.device("cpu")))
    assert len(whole) == 3
    torch.testing.assert_close(
        on_ranks(3, gradients_in_own_loop, options, by_tokens)[2], whole, atol=1e-6, rtol=0
    )


@given(st.integers(1, 40), st.integers(1, 20), st.integers(1, 5), st.integers(1, 4))
def test_accumulation_keeps_ranks_in_step_and_within_the_limit(size, batch, world_size, device_batch):
    loaders = simulated(range(size), world_size, global_batch=batch, device_batch=device_batch)
    promised = {len(loader) for loader in loaders}
    passes = [[(rows, loader.weight, loader.ends_step) for rows in loader] for loader in loaders]
    assert promised == set(map(len, passes))
    assert len({tuple(ends for *_, ends in turns) for turns in passes}) == 1
    assert max(len(rows) for rows, *_ in flat(passes)) <= device_batch
    assert sorted(flat(rows for rows, weight, _ in flat(passes) if weight)) == list(range(size))
    assert sum(weight for _, weight, _ in flat(passes)) == pytest.approx(world_size * -(-size // batch))


def test_pinned_micro_batches_have_the_same_rows_and_noise_on_any_world_size():
    def parts(world_size):
        loaders = simulated(range(30), world_size, global_batch=12, micro_batches=4)
        return sorted((rows, loader.noise_seed) for loader in loaders for rows in loader if loader.weight)

    assert parts(1) == parts(3) == parts(5)


def gathered(size, world):
    loader = make_loader(range(size), 4, train=False)
    batches = list(loader)
    return [
        loader.gather([batch * 2 for batch in batches]).tolist(),
        loader.gather(torch.cat(batches) * 2).tolist(),
        loader.gather([batch.numpy() * 2 for batch in batches]).tolist(),
        loader.gather([{"a": batch, "b": (batch * 2).tolist()} for batch in batches])["b"],
        loader.gather([(batch, batch * 2) for batch in batches])[1].tolist(),
        [int(text) for text in loader.gather([str(2 * row) for batch in batches for row in batch.tolist()])],
        [row["y"] for row in loader.gather([{"y": 2 * row} for batch in batches for row in batch.tolist()])],
        [
            int(row[0])
            for row in loader.gather([2 * batch[:, None].repeat(1, batch[0] + 1) for batch in batches])
        ],
    ]


@pytest.mark.parametrize("size", [1, 2, 13])
def test_gather_returns_each_row_once_in_order(size):
    assert on_ranks(3, gathered, size) == [[list(range(0, 2 * size, 2))] * 8] * 3


def gather_with_a_fault_on_one_rank(world):
    loader = make_loader(range(12), 4, train=False)
    with pytest.raises(ValueError) as error:
        loader.gather(list(loader)[world.rank :])
    return str(error.value)


def test_one_ranks_wrong_outputs_are_an_error_on_all():
    assert all("Rank 1's" in message for message in on_ranks(2, gather_with_a_fault_on_one_rank))


def test_every_rank_can_have_the_whole_set():
    loader = make_loader(range(7), 3, train=False, split=False, rank=1, world_size=2)
    assert loader.gather(list(loader)).tolist() == list(range(7))


def test_a_key_function_gives_the_lengths():
    texts = ["x" * (row % 9 + 1) for row in range(50)]
    by_key, given = (make_loader(texts, max_tokens=20, lengths=how) for how in (len, list(map(len, texts))))
    assert list(by_key) == list(given)


class Faulty:
    def __len__(self):
        return 2

    def __getitem__(self, row):
        raise KeyError("no such file")


def test_a_workers_error_keeps_its_message():
    with pytest.raises(KeyError) as error:
        list(make_loader(Faulty(), 2, workers=1))
    assert error.value.args == ("no such file",)
    assert "__getitem__" in error.value.__notes__[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": []}, "empty"),
        ({"rank": 2, "world_size": 2}, "rank 2"),
        ({"rank": 1}, "both"),
        ({"weights": [1, 2]}, "5 rows"),
        ({"lengths": [1, 2]}, "5 rows"),
        ({"lengths": [[1, 2], [1], [1], [1], [1]]}, "same number"),
        ({"train": False, "drop_last": True}, "every row once"),
        ({"batch_size": 2}, "use global_batch"),
        ({"num_workers": 2}, "use workers"),
        ({"workers": -1}, "workers must"),
        ({"device_tokens": 5}, "lengths"),
        ({"micro_batches": 2, "device_batch": 1}, "either"),
        ({"seed": None}, "seed"),
        ({"subset": [5]}, "row 5"),
        ({"subset": [True] * 5}, "mask"),
        ({"subset": 3}, "fraction"),
        ({"weights": [1, 1, 0, 0, 0], "replacement": False, "epoch_size": 3}, "2 have a weight"),
        ({"dataset": iter([1]), "weights": [1]}, "a stream takes"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_loader(**{"dataset": range(5), "global_batch": 2} | arguments)
