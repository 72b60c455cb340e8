"""Shards in a store give what their local copy gives, and each row is fetched once and ahead of time."""

import gc
import os
import random
import shutil
import sys
import time
import urllib.request
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from benchmarks.local_store import Relay, free_ports
from common.data import TarShards, make_loader, write_shards
from common.data.store import shards as stored_rows
from common.data.store.transport import Request
from support import ROOT, python_path, run, wait_until
from toy.shards import ROWS, everything, noisy, rows_asked_for, without_checksums, write_rows

pytestmark = pytest.mark.xdist_group("store")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("shards"))


def steps(dataset, **options):
    return list(make_loader(dataset, 12, transform=noisy, collate_fn=list, **options))


@pytest.mark.parametrize(
    "form", ["", "/", "/shard-{000000..000002}.tar", "/shard-*[02].tar", "/shard-000001.tar"]
)
def test_s3_gives_the_local_rows_and_fingerprint(s3, folder, form):
    stored, local = TarShards(s3.upload(folder) + form), TarShards(f"{folder}{form}")
    assert everything(stored) == everything(local) and stored[-1] == local[-1]
    assert stored.fingerprint == local.fingerprint


def test_tars_without_an_index_are_read_through_if_they_are_named(s3, folder, tmp_path, caplog):
    address = s3.upload(shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("index.*")))
    stored = TarShards([f"{address}/shard-00000{number}.tar" for number in range(3)])
    assert everything(stored) == everything(TarShards(folder))
    assert stored.fingerprint == TarShards(folder).fingerprint
    assert "shard-000002.tar is in no index" in caplog.text
    with pytest.raises(ValueError, match=f"there is no {address}/index.json.*or name the tars"):
        TarShards(address)


def test_shards_of_release_0_1_open_from_a_store(s3):
    released = ROOT / "tests/stored/format-1/images/train"
    assert everything(TarShards(s3.upload(released))) == everything(TarShards(released))


def test_a_public_bucket_needs_no_keys_and_a_private_one_says_so(s3, folder):
    options = {"anon": True, "endpoint_url": s3.url}
    assert len(everything(TarShards(s3.upload(folder, "public"), storage_options=options))) == ROWS
    assert not any("Signature" in request for request in s3.requests)
    with pytest.raises(ValueError, match=r"index\.json: the store answers 403 AccessDenied"):
        TarShards(s3.upload(folder), storage_options=options)


def test_the_reader_can_agree_to_pay(s3, folder):
    assert TarShards(s3.upload(folder), storage_options={"requester_pays": True})[3]["cls"] == 3
    assert all("x-amz-request-payer: requester" in request for request in s3.requests)


def test_cloud_storage_gives_the_local_rows_and_is_sent_the_token(folder):
    from gcp_storage_emulator.server import create_server
    from google.oauth2.credentials import Credentials

    port = free_ports(1)[0]
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        for path in folder.glob("[!.]*"):
            upload = f"upload/storage/v1/b/bucket/o?uploadType=media&name=a%20set/{path.name}"
            headers = {"Content-Type": "application/octet-stream"}
            sent = urllib.request.Request(f"http://127.0.0.1:{port}/{upload}", path.read_bytes(), headers)
            urllib.request.urlopen(sent).close()
        os.environ["STORAGE_EMULATOR_HOST"] = (relay := Relay(port)).url
        stored = TarShards("gs://bucket/a set", storage_options={"token": Credentials("a-token")})
        assert everything(stored) == everything(TarShards(folder)) and stored[7]["cls"] == 7
        assert all("Bearer a-token" in request for request in relay.requests)
        with pytest.raises(ValueError, match=r"there is no gs://bucket/other/index\.json"):
            TarShards("gs://bucket/other", storage_options={"token": "anon"})


def test_a_web_server_gives_the_local_steps_to_forked_workers(https, folder):
    stored = TarShards(f"https://{https(folder)}")
    stored.read_ahead(range(ROWS))  # The workers can't finish what their parent has begun.
    assert steps(stored, workers=2, timeout=20) == steps(TarShards(folder))


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_get_the_local_steps_and_each_row_is_fetched_once(s3, folder, workers):
    stored, local = TarShards(s3.upload(folder)), TarShards(folder)
    s3.requests.clear()
    for rank in range(3):
        place = {"rank": rank, "world_size": 3}
        assert steps(stored, workers=workers, **place) == steps(local, **place)
    assert Counter(rows_asked_for(s3.requests, folder)) == Counter(range(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_sign_for_themselves(s3, folder, method):
    stored = TarShards(s3.upload(folder))
    assert steps(stored, workers=2, multiprocessing_context=method) == steps(TarShards(folder))


def test_a_resume_fetches_none_of_the_rows_before_it(s3, folder):
    local = make_loader(TarShards(folder), 12, collate_fn=list)
    seen = [sample["cls"] for _, batch in zip(range(7), local, strict=False) for sample in batch]
    resumed = make_loader(TarShards(s3.upload(folder)), 12, collate_fn=list)
    resumed.load_state_dict(local.state_dict())
    s3.requests.clear()
    rest = [sample["cls"] for batch in resumed for sample in batch]
    assert sorted(rows_asked_for(s3.requests, folder)) == sorted(rest) == sorted({*range(ROWS)} - {*seen})


@pytest.mark.parametrize(
    "wrap",
    [lambda shards: shards, lambda shards: Subset(ConcatDataset([[], shards]), range(ROWS - 1, -1, -1))],
)
def test_the_rows_of_later_steps_are_under_way_before_the_first_is_read(s3, folder, wrap):
    loader = make_loader(wrap(TarShards(s3.upload(folder))), 2, collate_fn=list)
    s3.requests.clear()
    s3.delay, began, batches = 0.1, time.monotonic(), iter(loader)
    next(batches)
    wait_until(lambda: len(rows_asked_for(s3.requests, folder)) == ROWS, seconds=5)
    assert len(list(batches)) == ROWS / 2 - 1
    assert time.monotonic() - began < ROWS * s3.delay / 3  # They are out at the same time.


def test_torchs_own_loader_and_a_lengths_function_fetch_rows_together(s3, folder):
    stored = TarShards(s3.upload(folder), lambda sample: sample["cls"])
    s3.requests.clear()
    assert torch.cat(list(DataLoader(stored, 40))).tolist() == list(range(ROWS))
    assert len(s3.requests) == 5  # Three batches, of which two cross into the next shard.
    stored.read_ahead([])
    make_loader(stored, max_tokens=500, lengths=lambda number: number + 1)
    assert len(s3.requests) == 5 + 3


def test_a_wrapper_that_forwards_attributes_is_not_passed_by(s3, folder):
    class Shifted:
        def __init__(self, shards):
            self.shards = shards

        def __getattr__(self, name):
            return getattr(self.shards, name)

        def __len__(self):
            return ROWS + 1

        def __getitem__(self, row):
            return self.shards[row - 1]["cls"]

    wanted = [ROWS - 1, *range(ROWS)]
    assert torch.cat(list(DataLoader(Shifted(TarShards(folder)), 50))).tolist() == wanted
    stored = Shifted(TarShards(s3.upload(folder)))
    assert torch.cat(list(make_loader(stored, 50, train=False))).tolist() == wanted


def test_a_subclass_keeps_its_own_way_to_read_a_batch(s3, folder):
    class Summed(TarShards):
        def __getitems__(self, rows):
            return sum(self[row]["cls"] for row in rows)

    for source in (folder, s3.upload(folder)):
        assert list(make_loader(Summed(source), 60, train=False, collate_fn=int)) == [1770, 5370]


def test_a_subset_keeps_the_rows_ahead_and_no_answer_waits_for_the_collector(s3, folder):
    stored = TarShards(s3.upload(folder))
    s3.requests.clear()
    gc.collect()
    gc.disable()
    try:
        assert steps(Subset(stored, range(ROWS))) == steps(TarShards(folder))
        stored.read_ahead([])
        assert sum(type(each) is Request for each in gc.get_objects()) <= 1
    finally:
        gc.enable()
    assert Counter(rows_asked_for(s3.requests, folder)) == Counter(range(ROWS))


def test_a_proxy_from_the_environment_is_used(s3, folder):
    path = s3.upload(folder, "public").removeprefix("s3://")
    os.environ["http_proxy"] = s3.url
    assert TarShards(f"http://127.0.0.1:1/{path}")[3]["cls"] == 3


def test_rows_beyond_the_memory_limit_come_in_later_turns(s3, folder, monkeypatch):
    monkeypatch.setattr(stored_rows, "_MOST_BYTES_AHEAD", 50_000)
    stored = TarShards(s3.upload(folder))
    s3.requests.clear()
    stored.read_ahead(range(ROWS))
    assert stored[0]["cls"] == 0 and 10 < len(rows_asked_for(s3.requests, folder)) < 20
    assert [stored[row]["cls"] for row in range(ROWS)] == list(range(ROWS))
    assert rows_asked_for(s3.requests, folder) != [] and len(s3.requests) < 15
    assert Counter(rows_asked_for(s3.requests, folder)) == Counter(range(ROWS))


def test_fetching_draws_nothing_from_the_generator_that_is_seeded_for_a_row(s3, folder):
    stored, faults = TarShards(s3.upload(folder)), iter(["cut", None] * 20)
    s3.fault, before = lambda request: next(faults, None), random.getstate()
    stored.read_ahead(range(ROWS - 1, -1, -1))
    assert [stored[row]["cls"] for row in range(ROWS)] == list(range(ROWS))
    assert random.getstate() == before


def test_a_cache_keeps_what_fits_and_its_damage_is_fetched_again(s3, folder, tmp_path):
    address, wanted = s3.upload(folder), steps(TarShards(folder))

    def fetched(most_bytes):
        stored = TarShards(address, cache=(tmp_path, most_bytes))
        s3.requests.clear()
        assert steps(stored) == wanted
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= most_bytes
        return sorted(rows_asked_for(s3.requests, folder))

    assert fetched(10**9) == list(range(ROWS))
    assert fetched(10**9) == []
    stops = np.load(folder / "index.npy")[:, 1]
    with next(tmp_path.iterdir()).open("r+b") as file:
        file.seek(stops[4] - 1)
        file.write(b"!")
    assert fetched(int(stops[29])) == [4, *range(30, ROWS)]
    assert fetched(int(stops[29])) == list(range(30, ROWS))


def test_a_cache_needs_checksums_and_a_folder(s3, folder, tmp_path):
    with pytest.raises(ValueError, match="a cache needs an index with checksums"):
        TarShards(s3.upload(without_checksums(folder, tmp_path / "old")), cache=(tmp_path, 1000))
    with pytest.raises(ValueError, match="can't keep a cache in"):
        TarShards(s3.upload(folder), cache=(folder / "index.json", 1000))


def test_shards_are_not_written_to_a_store_nor_mixed_with_local_ones(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="which you then upload"):
        write_shards([{"cls": 1}], "s3://bucket/set")
    assert not any(tmp_path.iterdir())
    with pytest.raises(ValueError, match="is on the disk, but other shards"):
        TarShards(["s3://bucket/a.tar", folder / "shard-000000.tar"])


@pytest.mark.slow
def test_a_copy_under_another_name_reads_a_store_and_ends_quietly(s3, folder, tmp_path):
    shutil.copytree(ROOT / "common/data", tmp_path / "samestep_data")
    program = f"""
import sys
from samestep_data import TarShards
sys.modules["aiohttp"] = None
try:
    TarShards("s3://bucket/set")
except ImportError as error:
    print(error)
del sys.modules["aiohttp"]
shards = TarShards({s3.upload(folder)!r})
print(shards[5]["cls"], "common" in sys.modules)
shards.read_ahead(range(100, 0, -1))
"""
    s3.delay = 0.05
    advice, *rest = run(sys.executable, "-c", program, env={"PYTHONPATH": python_path(tmp_path)}).splitlines()
    assert "the extra `store`: pip install s3fs gcsfs" in advice and rest == ["5 False"]
