import random
from itertools import count, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import Counting, flat, simulated, steps_of, with_noise
from torch.utils.data import DataLoader, IterableDataset

from common.data import make_loader, shard_batches
from support import on_ranks


@given(st.integers(1, 70), st.integers(1, 9), st.integers(2, 6), st.integers(1, 30), st.booleans())
def test_a_stream_gives_the_same_steps_on_any_world_size(size, batch, world_size, buffer, by_tokens):
    options = (
        {"max_tokens": batch + 5, "lengths": lambda row: row % 6 + 1}
        if by_tokens
        else {"global_batch": batch}
    )
    options |= {"shuffle_buffer": buffer, "transform": with_noise}
    alone, many = (simulated(Counting(size, shuffle=True), ranks, **options) for ranks in (1, world_size))
    for _ in range(2):
        steps = steps_of(many)
        assert steps == steps_of(alone)
        assert sorted(row for row, _ in flat(steps)) == list(range(size))


def test_ranks_times_workers_cover_a_stream_once_and_passes_differ():
    options = {"global_batch": 7, "transform": with_noise}
    plain, parallel = simulated(Counting(45), 1, **options), simulated(Counting(45), 3, workers=2, **options)
    first, second = steps_of(parallel), steps_of(parallel)
    assert [first, second] == [steps_of(plain), steps_of(plain)]
    assert [row for row, _ in first[0]] != [row for row, _ in second[0]]


@pytest.mark.parametrize("size", [20, 21, 23, 29])
def test_a_streams_tail_is_dropped_on_request_and_counted(size):
    loaders = simulated(Counting(size), 3, global_batch=5, drop_last=True, shuffle_buffer=10)
    assert list(map(len, steps_of(loaders))) == [5] * (size // 5)
    assert [loader.dropped for loader in loaders] == [size % 5] * 3


def test_an_endless_stream_resumes_on_another_world_size():
    whole, stopped, resumed = (
        simulated(count, ranks, global_batch=6, shuffle_buffer=20) for ranks in (1, 4, 3)
    )
    seen = steps_of(stopped, 5)
    for loader in resumed:
        loader.load_state_dict(stopped[0].state_dict())
    assert seen + steps_of(resumed, 6) == steps_of(whole, 11)


def evaluated(world):
    loader = make_loader(Counting(13), 4, train=False, shuffle_buffer=8)
    return loader.gather(list(loader)).tolist()


def test_a_stream_is_evaluated_once_in_order():
    assert on_ranks(3, evaluated) == [list(range(13))] * 3


def test_len_is_given_only_where_it_is_known():
    assert len(make_loader({1, 2, 3}, 2)) == 2
    with pytest.raises(TypeError, match="not known"):
        len(make_loader(Counting(3), 2))


def test_a_stream_that_cannot_be_read_again_is_named():
    loader = make_loader(iter(range(5)), 2)
    next(iter(loader))
    with pytest.raises(ValueError, match="only once"):
        list(loader)


def test_a_token_budget_is_filled_however_small_the_buffer():
    loader = make_loader(Counting(500), max_tokens=100, lengths=lambda row: 2, shuffle_buffer=10)
    assert list(map(len, loader)) == [50] * 10


def test_a_reader_may_use_one_list_for_all_its_batches():
    def reader():
        batch = []
        for row in range(4):
            batch[:] = [row]
            yield batch

    assert [list(shard_batches(reader, rank, 2)()) for rank in range(2)] == [[[0], [2]], [[1], [3]]]


def test_an_overlong_row_in_a_stream_is_named():
    with pytest.raises(ValueError, match="from row 0 of the stream, row 19 has 19 tokens"):
        list(make_loader(Counting(20), max_tokens=18, lengths=int, shuffle_buffer=10))


@given(st.integers(1, 20), st.integers(1, 6), st.booleans())
def test_batches_are_dealt_in_turn_with_equal_counts(size, world_size, drop_last):
    readers = [
        shard_batches(lambda: iter(range(size)), r, world_size, drop_last=drop_last)
        for r in range(world_size)
    ]
    rounds = list(zip(*([(batch, reader.weight) for batch in reader()] for reader in readers), strict=True))
    dropped = size % world_size * drop_last
    assert [batch for batch, weight in flat(rounds) if weight] == list(range(size - dropped))
    assert all(sum(weight for _, weight in turn) == pytest.approx(world_size) for turn in rounds)
    assert {reader.dropped for reader in readers} == {dropped}


def test_a_reader_that_shuffles_does_so_alike_on_all_ranks():
    readers = [shard_batches(lambda: iter(random.sample(range(12), 12)), rank, 3) for rank in range(3)]
    first, second = (flat(reader() for reader in readers) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert len(list(islice(shard_batches(count, 0, 2)(), 3))) == 3


class Dealt(IterableDataset):
    def __init__(self, rank):
        self.reader = shard_batches(Counting(24).__iter__, rank, 3)

    def __iter__(self):
        return self.reader()


def test_batches_are_dealt_over_workers_too():
    shares = [list(DataLoader(Dealt(rank), None, num_workers=2)) for rank in range(3)]
    assert flat(zip(*shares, strict=True)) == list(range(24))
