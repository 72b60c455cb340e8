import gzip
import io
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from rows import flat, simulated, steps_of

from common.data import Phase, TarShards, index_shards, make_loader, write_shards


def sample(row):
    return {"cls": row, "txt": f"né {row}\n", "meta.json": {"row": [row]}, "jpg": bytes([row % 256]) * row}


def number(sample):
    return sample["cls"]


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


@pytest.fixture
def folder(tmp_path):
    return write_shards(map(sample, range(25)), tmp_path / "shards", max_rows=10)


def test_samples_come_back_as_written_and_equal_samples_give_equal_bytes(folder, tmp_path):
    assert list(TarShards(folder)) == [{"__key__": f"{row:09d}", **sample(row)} for row in range(25)]
    (tmp_path / "again").mkdir()
    again = write_shards(map(sample, range(25)), tmp_path / "again", max_rows=10)
    assert all(path.read_bytes() == (again / path.name).read_bytes() for path in folder.iterdir())
    assert len(list(folder.glob("*.tar"))) == 3


def test_arrays_long_keys_and_a_byte_limit(tmp_path):
    samples = [{"__key__": f"a.b/{'é' * 200}{row}", "npy": np.full((50, 20), row)} for row in range(6)]
    dataset = TarShards(write_shards(samples, tmp_path / "out", max_bytes=25_000))
    assert len(dataset.paths) == 3
    assert dataset[5]["__key__"] == samples[5]["__key__"] and np.array_equal(
        dataset[5]["npy"], samples[5]["npy"]
    )


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_webdataset_reads_ours(folder):
    theirs = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False).decode()
    assert [{name: row[name] for name in sample(0)} for row in theirs] == list(map(sample, range(25)))


def test_we_read_webdatasets_with_or_without_an_index(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "train-%03d.tar"), maxcount=7, verbose=0) as writer:
        for row in range(25):
            writer.write({"__key__": f"dir/{row}", **sample(row)})
    expected = [{"__key__": f"dir/{row}", **sample(row)} for row in range(25)]
    sources = [tmp_path, tmp_path / "train-{000..003}.tar", tmp_path / "*.tar", sorted(tmp_path.iterdir())]
    assert all(list(TarShards(source)) == expected for source in sources)
    before = TarShards(tmp_path).fingerprint
    index_shards(tmp_path)
    assert list(TarShards(tmp_path / "train-{001..002}.tar")) == expected[7:21]
    assert list(TarShards(tmp_path)) == expected and TarShards(tmp_path).fingerprint == before


@pytest.mark.parametrize("sizes", [[40], [39, 1], [1, 0, 36, 3]])
def test_few_or_uneven_class_sorted_shards_starve_nobody_and_mix(tmp_path, sizes):
    rows = iter(range(40))
    for index, size in enumerate(sizes):
        write_tar(tmp_path / f"{index}.tar", [(f"{n}.cls", b"%d" % next(rows)) for n in range(size)])
    steps = steps_of(simulated(TarShards(tmp_path, number), 3, global_batch=20, workers=2))
    assert steps == steps_of(simulated(range(40), 1, global_batch=20))
    assert all(5 <= sum(row < 20 for row in step) <= 15 for step in steps)


def test_spawned_workers_and_phases(folder):
    dataset = TarShards(folder, number)
    assert dataset[24] == 24
    loader = make_loader(dataset, 5, workers=1, multiprocessing_context="spawn", collate_fn=list)
    assert sorted(flat(loader)) == list(range(25))
    sized = TarShards(folder, lambda sample, size: size)
    assert set(flat(make_loader(sized, 5, phases=[Phase(epoch=0, size=64)], collate_fn=list))) == {64}


def test_a_state_holds_for_a_copy_and_for_no_other_data(folder, tmp_path):
    state = make_loader(TarShards(folder), 5).state_dict()
    make_loader(TarShards(shutil.copytree(folder, tmp_path / "copy")), 5).load_state_dict(state)
    other = write_shards(map(sample, range(1, 26)), tmp_path / "other")
    with pytest.raises(ValueError, match="fingerprint was"):
        make_loader(TarShards(other), 5).load_state_dict(state)


def test_pickles_are_never_opened(tmp_path):
    objects = io.BytesIO()
    np.save(objects, np.array([{}]), allow_pickle=True)
    dataset = TarShards(
        write_tar(tmp_path / "a.tar", [("0.pyd", pickle.dumps([1])), ("1.npy", objects.getvalue())])
    )
    assert dataset[0]["pyd"] == pickle.dumps([1])
    with pytest.raises(ValueError, match=r"row 1.*1\.npy"):
        dataset[1]


def test_stray_files_are_no_samples(tmp_path):
    names = ["./._0.cls", "./0.cls", "./.DS_Store", "./0.txt", "README", "__MACOSX/1.cls", "a/Thumbs.db"]
    dataset = TarShards(write_tar(tmp_path / "a.tar", [(name, b"7") for name in names]))
    assert list(dataset) == [{"__key__": "./0", "cls": 7, "txt": "7"}]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.unlink(), "shard-000001.tar is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:2048]), "shard-000001.tar has changed"),
        (lambda path: shutil.copy(path, path.with_name("more.tar")), "more.tar is new"),
        (lambda path: path.with_name("index.json").write_text("{"), "index .* is damaged"),
        (lambda path: path.with_name("index.json").write_text('{"format": 2}'), "newer samestep"),
    ],
)
def test_shards_that_differ_from_their_index_are_named(folder, harm, message):
    harm(folder / "shard-000001.tar")
    with pytest.raises(ValueError, match=message):
        TarShards(folder)


def test_unusable_tars_are_named(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("0.cls", b"0"), ("1.cls", b"1"), ("0.txt", b"0")])
    with pytest.raises(ValueError, match="not adjacent"):
        TarShards(path)
    for data in (gzip.compress(path.read_bytes()), path.read_bytes()[:1024], path.read_bytes()[:1030], b""):
        (tmp_path / "b.tar").write_bytes(data)
        with pytest.raises(ValueError, match=r"b\.tar is not a whole, plain tar"):
            TarShards(tmp_path / "b.tar")
    with pytest.raises(ValueError, match="no tar file at"):
        TarShards(tmp_path / "c-{0..1}.tar")


@given(st.lists(st.tuples(st.integers(0, 8191), st.integers(0, 255)), min_size=1, max_size=5))
def test_damaged_bytes_give_our_error_or_all_rows(tmp_path_factory, changes):
    path = write_shards(map(sample, range(3)), tmp_path_factory.mktemp("fuzz") / "out") / "shard-000000.tar"
    data = bytearray(path.read_bytes())
    for place, value in changes:
        data[place] = value
    path.write_bytes(data)
    for indexed in (True, False):
        if not indexed:
            path.with_name("index.json").unlink()
        try:
            assert [len(row) for row in TarShards(path)] == [5] * 3
        except ValueError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([{"cls": 1}, {"pyd": [1]}], "sample 1, field 'pyd'.*pickle"),
        ([{"jpg": np.zeros(3)}], "give bytes"),
        ([{"cls": 1.5}], "field 'cls'"),
        ([{"__key__": "a.b", "cls": 1}], "no dot"),
        ([{"__key__": "../a", "cls": 1}], "leaves the folder"),
        ([{"__key__": "a", "cls": 1}] * 2, "repeats"),
    ],
)
def test_bad_samples_are_named_and_leave_no_folder(tmp_path, samples, message):
    with pytest.raises(ValueError, match=message):
        write_shards(samples, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_not_written_to(folder):
    with pytest.raises(ValueError, match="not empty"):
        write_shards([sample(1)], folder)
