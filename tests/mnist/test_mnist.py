import gzip
import hashlib
import runpy
import struct

import numpy as np
import pyarrow
import pytest
from PIL import Image
from torchvision.datasets import MNIST

from common.runtime.errors import InputError
from common.serving import export, load
from common.settings import EvalSettings
from common.training.exports import read_weights
from recipes.mnist.config import EvalConfig, PredictConfig
from recipes.mnist.formats.idx import read_idx
from recipes.mnist.predict import evaluate, predict
from support import (
    CPU,
    EXACT,
    SHARED,
    lines,
    needs_shared,
    on_ranks,
    results,
    serving,
    train_recipe,
    weights_hash,
)


def idx(values):
    return (
        struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.astype("u1").tobytes()
    )


def write_stripes(folder, ending="", side=9):
    """The label is the row that is lit."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 60), ("t10k", 7)):
        labels = np.arange(count) % 3
        images = np.eye(side)[labels * 3][:, :, None].repeat(side, 2) * 255
        for name, values in ((f"{split}-images-idx3-ubyte", images), (f"{split}-labels-idx1-ubyte", labels)):
            (folder / (name + ending)).write_bytes(gzip.compress(idx(values)) if ending else idx(values))
    return folder


def train(data, out, *flags):
    train_recipe("mnist", ["--data", data, "--out", out, "--global-batch", 10, "--epochs", 3, *flags])
    return out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(write_stripes(tmp_path_factory.mktemp("stripes")), tmp_path_factory.mktemp("run"))


def test_without_data_it_learns_the_bundled_digits(tmp_path):
    train_recipe("mnist", ["--out", tmp_path, "--epochs", 3])
    assert results(tmp_path)["eval"]["count"] == 297 and results(tmp_path)["eval"]["accuracy"] > 0.85


def test_gzipped_files_in_torchvisions_layout_give_the_same_run(run, tmp_path):
    write_stripes(tmp_path / "data/MNIST/raw", ".gz")
    assert weights_hash(train(tmp_path / "data", tmp_path / "run")) == weights_hash(run)
    write_stripes(tmp_path / "data/FashionMNIST/raw")
    with pytest.raises(InputError, match="give one of them"):
        train(tmp_path / "data", tmp_path / "run")


def test_eval_and_predict(run, tmp_path):
    data = write_stripes(tmp_path)
    evaluate(run / "final", EvalSettings(data=data, out=tmp_path / "scores"), CPU)
    assert results(tmp_path / "scores")["eval"] == {"count": 7, "accuracy": 1}
    output = tmp_path / "new/out.jsonl"
    predict(run / "final", PredictConfig(input=data / "t10k-images-idx3-ubyte", output=output), CPU)
    assert [row["prediction"] for row in lines(output)] == [0, 1, 2, 0, 1, 2, 0]
    table = tmp_path / "guesses.csv"
    predict(run / "final", PredictConfig(input=data / "t10k-images-idx3-ubyte", output=table), CPU)
    assert table.read_text().split() == ["prediction", *"0120120"]
    (write_stripes(tmp_path) / "t10k-labels-idx1-ubyte").write_bytes(idx(np.arange(7)))
    with pytest.raises(InputError, match="there is a label 6, but only 3 classes"):
        evaluate(run / "final", EvalSettings(data=tmp_path), CPU)
    with pytest.raises(InputError, match=r"takes images of \[9, 9\] pixels, not \[12, 12\]"):
        evaluate(run / "final", EvalSettings(data=write_stripes(tmp_path, side=12)), CPU)


def test_exact_on_one_and_two_ranks_from_synthetic_data(tmp_path):
    for size in (1, 2):
        flags = ["--data", "synthetic", "--max-steps", 3, "--out", tmp_path / str(size), *EXACT]
        on_ranks(size, train_recipe, "mnist", flags)
    assert weights_hash(tmp_path / "1") == weights_hash(tmp_path / "2")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "train-images-idx3-ubyte",
            idx(np.zeros((60, 9, 9)))[:-1],
            "should hold 60 x 9 x 9 bytes, but has 4859",
        ),
        ("train-images-idx3-ubyte", b"<html>", "is not an IDX file"),
        ("train-labels-idx1-ubyte", idx(np.zeros(59)), "60 train images, but 59 labels"),
        ("t10k-labels-idx1-ubyte", idx(np.full(7, 3)), "a label 3, but only 3 classes"),
    ],
    ids=["cut", "html", "count", "label"],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (write_stripes(tmp_path / "data") / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        train(tmp_path / "data", tmp_path / "run")


def test_a_named_set_is_downloaded_once_and_offline_the_error_says_what_to_fetch(run, tmp_path, monkeypatch):
    files = sorted(write_stripes(tmp_path / "site", ".gz").iterdir())
    monkeypatch.setattr(
        MNIST, "resources", [(f.name, hashlib.md5(f.read_bytes()).hexdigest()) for f in files]
    )
    with serving(tmp_path / "site") as (address, asked):
        monkeypatch.setattr(MNIST, "mirrors", [address])
        assert weights_hash(train("mnist", tmp_path / "run", "--cache-dir", tmp_path / "a")) == weights_hash(
            run
        )
    assert asked
    train("mnist", tmp_path / "run", "--cache-dir", tmp_path / "a")
    with pytest.raises(InputError, match=r"fetch t10k-images.* MNIST/raw under .*b/downloads/mnist"):
        train("mnist", tmp_path / "run", "--cache-dir", tmp_path / "b")
    with pytest.raises(InputError, match="Did you mean 'fashion-mnist'"):
        train("fashionmnist", tmp_path / "run")


def test_emnists_names_and_its_images_by_column(run, tmp_path):
    for file in list(write_stripes(data := tmp_path / "data").iterdir()):
        values = read_idx(file, 3).swapaxes(1, 2) if "images" in file.name else read_idx(file, 1)
        for kind in ("letters", "digits"):
            (data / f"emnist-{kind}-{file.name.replace('t10k', 'test')}").write_bytes(idx(values))
        file.unlink()
    with pytest.raises(InputError, match="give one of them, or use --include"):
        train(data, tmp_path / "run")
    assert weights_hash(train(data, tmp_path / "run", "--include", "*letters*")) == weights_hash(run)


def write_pngs(folder, layout):
    """The rows of `write_stripes`, in class folders or beside a table."""
    table = ["file,label,split"]
    for split, count in (("train", 60), ("test", 7)):
        for row in range(count):
            name = f"{split}/{row % 3}/{row:02d}.png" if layout == "folders" else f"all/{split}{row:02d}.png"
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((np.eye(9)[row % 3 * 3][:, None].repeat(9, 1) * 255).astype("u1")).save(
                folder / name
            )
            table.append(f"{name},{row % 3},{split}")
    if layout == "table":
        (folder / "labels.csv").write_text("\n".join(table))
    return folder


def test_image_files_are_trained_on_scored_and_predicted(run, tmp_path):
    assert weights_hash(train(write_pngs(tmp_path / "table", "table"), tmp_path / "run")) == weights_hash(run)
    data, output = write_pngs(tmp_path / "data", "folders"), tmp_path / "out.jsonl"
    evaluate(run / "final", EvalConfig(data=data, out=tmp_path / "scores"), CPU)
    assert results(tmp_path / "scores")["eval"] == {"count": 7, "accuracy": 1}
    for source, count in ((data / "test", 7), (data / "test/2/02.png", 1)):
        predict(run / "final", PredictConfig(input=source, output=output), CPU)
        assert [row["prediction"] for row in lines(output)] == [
            int(row["file"][-6:-4]) % 3 for row in lines(output)
        ]
        assert len(lines(output)) == count
    Image.new("L", (8, 8)).save(data / "test/2/small.png")
    with pytest.raises(InputError, match=r"small\.png has \(8, 8\) pixels"):
        predict(run / "final", PredictConfig(input=data / "test", output=output), CPU)
    (data / "train/0").rename(data / "train/zero")
    with pytest.raises(InputError, match="use the imagenet recipe"):
        train(data, tmp_path / "named")


def test_class_folders_alone_are_scored_or_split_and_the_account_names_them(run, tmp_path, caplog):
    caplog.set_level("INFO")
    data = write_pngs(tmp_path / "data", "folders")
    evaluate(run / "final", EvalConfig(data=data / "test", out=tmp_path / "scores"), CPU)
    assert results(tmp_path / "scores")["eval"] == {"count": 7, "accuracy": 1}
    for held, flags in ((15, ["--holdout", 0.25]), (6, [])):
        out = train(data / "train", tmp_path / str(held), "--split-duplicates", *flags)
        assert (results(out)["train_rows"], results(out)["val"]["count"]) == (60 - held, held)
    (data / "test").rename(data / "val")
    assert (train(data, tmp_path / "run") / "best").exists()
    assert "train: 60 images in 3 classes (0, 1, 2), from train" in caplog.text
    assert "val: 7 images in 3 classes (0, 1, 2), from val" in caplog.text
    with pytest.raises(InputError, match="has one already"):
        train(data, tmp_path / "twice", "--holdout", 0.25)


def test_holdout_gives_a_validation_set(tmp_path):
    train_recipe("mnist", ["--out", tmp_path, "--max-steps", 2, "--holdout", 0.2])
    assert results(tmp_path)["train_rows"] == 1200 and (tmp_path / "best").exists()


@needs_shared
def test_mnists_own_labels():
    labels = read_idx(SHARED / "mnist/mnist-t10k/t10k-labels-idx1-ubyte.gz", 1)
    assert (len(labels), labels[:5].tolist()) == (10_000, [7, 2, 1, 0, 4])


def test_predict_load_and_the_export_give_the_scored_predictions(tmp_path):
    write_stripes(data := tmp_path / "data")
    train_recipe("mnist", ["--data", data, "--max-steps", 30, "--out", run := tmp_path / "run"])
    scored = [{"prediction": row["prediction"]} for row in lines(run / "predictions.jsonl")]
    file = data / "t10k-images-idx3-ubyte"
    predict(run / "final", PredictConfig(input=file, output=tmp_path / "out.jsonl"), CPU)
    export(run, "onnx", tmp_path / "served")
    served = runpy.run_path(tmp_path / "served/predict.py")["Predictor"]()
    images = read_idx(file, dimensions=3)
    assert len({row["prediction"] for row in scored}) == 3
    assert lines(tmp_path / "out.jsonl") == load(run)(images.tolist()) == served(images) == scored
    for model in (load(run), served):
        with pytest.raises((InputError, ValueError), match="whole numbers from 0 to 255"):
            model(images / 255)


def test_init_from_keeps_each_class_and_adds_new_ones(run, tmp_path):
    data = write_stripes(tmp_path / "data")
    (data / "train-labels-idx1-ubyte").write_bytes(idx(np.arange(60) % 5))
    wider = train(data, tmp_path / "run", "--init-from", run, "--lr", 0)
    old, new = (read_weights(each / "final")["layers.10.weight"] for each in (run, wider))
    assert len(new) == 5 and new[:3].equal(old)


def test_load_refuses_a_table_which_would_give_its_column_names(run):
    for table in ({"pixels": [np.zeros((9, 9), int)]}, pyarrow.table({"pixels": [1]})):
        with pytest.raises(InputError, match="such as one column"):
            load(run)(table)


def test_prepare_refuses_a_flag_that_training_would(tmp_path):
    with pytest.raises(InputError, match="--encoding would do nothing"):
        train(write_stripes(tmp_path / "data"), tmp_path / "run", "--encoding", "cp1250", "--plan-only")


@pytest.mark.parametrize("given", [{"skip_bad_rows": True}, {"take_split": "train"}, {"class_depth": 2}])
def test_flags_for_tables_and_image_files_are_refused_with_idx_files(given, tmp_path):
    write_stripes(tmp_path)
    ((name, value),) = given.items()
    flag = f"--{name.replace('_', '-')}"
    flags = ["--data", tmp_path, "--out", tmp_path / "run", flag, *[value] * (value is not True)]
    with pytest.raises(InputError, match=f"{flag} would do nothing"):
        train_recipe("mnist", flags)
    with pytest.raises(InputError, match=f"{flag} would do nothing"):
        evaluate(tmp_path / "run", EvalConfig(data=tmp_path, **given), CPU)
    images = tmp_path / "t10k-images-idx3-ubyte"
    with pytest.raises(InputError, match="--include would do nothing"):
        predict(tmp_path / "run", PredictConfig(input=images, output=tmp_path / "a.csv", include=("a",)), CPU)
