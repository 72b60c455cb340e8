"""--fit, --balance-classes, and the ids of images."""

import json
import runpy
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from common.cli.options import training_settings
from common.data import class_balanced_weights
from common.images import PackOptions, SplitOptions
from common.images.networks import Card
from common.images.sets import load_corpus, pack
from common.runtime.errors import InputError
from common.serving import export, load
from recipes.imagenet.config import Crop, EvalConfig
from recipes.imagenet.data import TrainingView, centre_view
from recipes.imagenet.model import viewed
from recipes.imagenet.predict import evaluate
from recipes.imagenet.speed import gpu_jpeg
from support import CPU, lines, results, train_recipe
from toy.encoder import write_csv
from toy.photos import encoded, smooth, write_photos

TINY = ["--preset", "finetune", "--no-pretrained", "--model", "small-resnet", "--widths", 8, 8]
TINY += ["--image-size", 16, "--global-batch", 16]


def settings(*flags):
    return training_settings("recipes.imagenet", list(map(str, flags)))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", ["png", "jpeg"])
@pytest.mark.parametrize("shape", [(100, 400), (300, 150), (20, 20)])
@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_training_and_scoring_see_what_pillow_makes_of_the_whole_image(fit, shape, kind):
    config, image = settings(*TINY, "--fit", fit, "--no-flip"), smooth(*shape)
    card = viewed(Card(architecture="", classes=[], size=48, rectangular=True), config)
    data, view, crop = (
        encoded(image, kind, quality=98, subsampling=0),
        TrainingView(config, card),
        Crop(48, 0.1),
    )
    expected = image.resize((48, 48), Image.Resampling.BILINEAR)
    if fit == "pad":
        expected = ImageOps.pad(image, (48, 48), Image.Resampling.BILINEAR, (124, 116, 104))
    decoded_later = gpu_jpeg.decode_batch([gpu_jpeg.keep_encoded(data, crop)], view, torch.device("cpu"))[0]
    for seen in (centre_view(card, data), view(data, crop), decoded_later):
        assert np.abs(seen.permute(1, 2, 0).numpy() - np.array(expected, float)).mean() < 2.5


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """Wide tiles, whose only defect lies at one end."""
    folder = tmp_path_factory.mktemp("tiles")
    for split, count in (("train", 8), ("val", 4)):
        for name in ("good", "chipped"):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                tile = Image.blend(Image.new("RGB", (96, 32), "grey"), smooth(32, 96, count + number), 0.1)
                if name == "chipped":
                    tile.paste("red", (number % 2 * 80, 0, number % 2 * 80 + 16, 32))
                tile.save(folder / split / name / f"{number}.png")
    return folder


@pytest.mark.parametrize("flags", [[], pytest.param(["--fit", "pad"], marks=pytest.mark.slow)])
def test_fine_tuning_finds_a_defect_at_the_edge_also_in_predict_and_in_the_export(tiles, flags, tmp_path):
    more = ["--data", tiles, "--lr", 0.02, "--max-steps", 30, "--eval-every", 30]
    train_recipe("imagenet", [*TINY, *flags, *more, "--out", run := tmp_path / "run"])
    assert results(run)["eval"]["accuracy"] == 1
    rows = lines(run / "predictions.jsonl")
    export(run, "onnx", tmp_path / "served")
    served = runpy.run_path(str(tmp_path / "served/predict.py"))["Predictor"]()
    for predictor in (load(run), served):
        found = predictor([tiles / "val" / row["file"] for row in rows])
        assert [row["probability"] for row in found] == pytest.approx(
            [r["confidence"] for r in rows], abs=1e-3
        )
    with pytest.raises(InputError, match="--eval-crop would do nothing"):
        evaluate(run / "final", EvalConfig(data=tiles, fit="pad", eval_crop=0.9), CPU)


def test_a_run_from_before_the_flag_keeps_its_crop(tiles, tmp_path):
    flags = [*TINY, "--data", tiles, "--min-scale", 0.5, "--max-steps", 2, "--out", tmp_path]
    with pytest.raises(InputError, match=r"--min-scale would do nothing.* --fit own"):
        train_recipe("imagenet", flags)
    train_recipe("imagenet", [*flags, "--fit", "own", "--stop-at", 1])
    record = json.loads((tmp_path / "run.json").read_text())
    for part in ("settings", "defaults"):
        del record[part]["fit"], record[part]["balance_classes"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    (tmp_path / "config.toml").write_text((tmp_path / "config.toml").read_text().replace('fit = "own"\n', ""))
    assert train_recipe("imagenet", flags)
    card = Card.load(tmp_path / "final")
    assert (card.crop_mode, card.crop) == ("center", 0.875)
    assert results(tmp_path)["eval"]["accuracy"] == 0.5  # The two classes look the same to it.


def test_balanced_classes_are_drawn_equally_often(tmp_path):
    for name, count in (("blue", 2), ("red", 38)):
        write_photos(tmp_path / "data/train", count, [name])
    write_photos(tmp_path / "data/val", 1, ["red"])
    flags = [*TINY, "--balance-classes", "--max-steps", 25, "--trace"]
    train_recipe("imagenet", [*flags, "--data", tmp_path / "data", "--out", tmp_path / "run"])
    drawn = Counter(row < 2 for step in lines(tmp_path / "run/trace.jsonl") for row in step["rows"])
    assert 0.4 < drawn[True] / drawn.total() < 0.6
    pack(PackOptions(data=tmp_path / "data", out=tmp_path / "shards"))
    with pytest.raises(InputError, match="--balance-classes needs the images' folder"):
        train_recipe("imagenet", [*flags, "--data", tmp_path / "shards", "--out", tmp_path / "other"])


def test_several_labels_are_balanced_as_in_a_matrix(tmp_path):
    masks = [[1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 0, 1], [1, 1, 0], [0, 0, 0], [0, 0, 0]]
    write_photos(tmp_path, len(masks), ["red"])
    rows = [(f"red/red{number}.jpg", *mask) for number, mask in enumerate(masks)]
    table = write_csv(tmp_path / "labels.csv", rows, ("file", "a", "b", "c"))
    corpus = load_corpus(table, None, SplitOptions(label_column="a,b,c", split_rule="none"))
    assert corpus.balanced_weights() == pytest.approx(class_balanced_weights(masks))


def test_an_image_has_the_same_id_in_shards(tiles, tmp_path):
    pack(PackOptions(data=tiles, out=tmp_path / "shards"))
    sets = (load_corpus(data, None, SplitOptions()).train for data in (tiles, tmp_path / "shards"))
    ours, packed = (list(map(images.row_id, range(16))) for images in sets)
    assert ours == packed and len(set(ours)) == 16
