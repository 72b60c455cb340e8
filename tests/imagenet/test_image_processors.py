"""A pretrained model gets the pixels of its own processor, which is the oracle here."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import models

from common.images import pretrained
from common.images.networks import Card
from common.runtime.errors import InputError
from recipes.imagenet.config import PredictConfig
from recipes.imagenet.predict import predictor
from support import CPU, train_recipe
from toy.photos import encoded, smooth, write_photo_set

pytestmark = pytest.mark.xdist_group("image-processors")

BLANK = Card(architecture="", classes=[])
SQUARE = {"height": 32, "width": 32}
SHORTER = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
FAMILIES = {
    "vit": (VIT | {"intermediate_size": 16}, "ViT", {"size": SQUARE}),
    "deit": (
        VIT | {"intermediate_size": 16},
        "DeiT",
        {"size": {"height": 37, "width": 37}, "crop_size": SQUARE},
    ),
    "beit": (VIT | {"intermediate_size": 16}, "Beit", {"size": SQUARE, "do_center_crop": False}),
    "dinov2": (VIT, "Bit", SHORTER),
    "clip": ({"vision_config": VIT | {"intermediate_size": 16}}, "CLIP", SHORTER),
    "siglip": ({"vision_config": VIT | {"intermediate_size": 16}}, "Siglip", {"size": SQUARE}),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4},
        "ViT",
        {"size": SQUARE},
    ),
    "resnet": (STAGES | {"embedding_size": 8}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "convnext": (STAGES | {"num_stages": 2}, "ConvNext", {"size": {"shortest_edge": 384}}),
    "poolformer": (
        STAGES | {"num_encoder_blocks": 2},
        "PoolFormer",
        {"size": {"shortest_edge": 32}, "crop_size": SQUARE},
    ),
    "levit": (
        {"image_size": 64, "hidden_sizes": [32, 32, 32], "depths": [1] * 3, "num_attention_heads": [2] * 3},
        "Levit",
        {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}},
    ),
    "mobilenet_v2": ({"depth_multiplier": 0.1}, "MobileNetV2", SHORTER),
    "mobilevit": ({"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7}, "MobileViT", SHORTER),
    "efficientnet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        {"size": SQUARE, "include_top": True, "resample": 0, "rescale_offset": False},
    ),
}


def photos(size):
    """Grainy, so that a shift of one pixel or another filter shows."""
    for seed, (tall, wide) in enumerate([(1.5, 2.3), (2.1, 0.9), (0.7, 0.7), (1.2, 5)]):
        values = np.array(smooth(int(size * tall) | 1, int(size * wide) | 1, seed)) * 0.6
        grain = np.random.default_rng(seed).integers(20, 80, values.shape)
        yield Image.fromarray((values + grain).astype(np.uint8))


def assert_same_pixels(card, process):
    for image in photos(card.size):
        levels = np.abs(card.pixel_values(image) - np.asarray(process(image))) * 255 * min(card.std)
        assert levels.max() < 3 and levels.mean() < 0.5


def pixels_of(processor):
    return lambda image: processor(image, return_tensors="pt").pixel_values[0]


def saved(family, folder):
    """Returns the model and its processor."""
    options, kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, id2label=dict(enumerate("abc")), architectures=[], **options
    )
    network = transformers.AutoModelForImageClassification.from_config(config)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    # As it is made, a network hardly heeds its input.
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.reset_parameters()
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1
    with torch.no_grad():
        network(**processor([smooth(40, 40, seed) for seed in range(4)], return_tensors="pt"))
    network.save_pretrained(folder), processor.save_pretrained(folder)
    return network.eval(), processor


def predictions(model, images):
    config = PredictConfig(input=model, output=model, model=str(model), probabilities=True)
    return predictor(None, config, CPU)([encoded(image, "png") for image in images])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_transformers_gets_its_processors_pixels_and_saves_one_like_it(family, tmp_path):
    network, processor = saved(family, tmp_path)
    card, _ = pretrained.load_pretrained(str(tmp_path))
    assert_same_pixels(card, pixels_of(processor))

    images = list(photos(card.size))
    # A deep random network magnifies even the rounding in which the two kinds of processor differ.
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    assert_same_pixels(card, pixels_of(processor))
    with torch.no_grad():
        theirs = network(**processor(images, return_tensors="pt")).logits.softmax(1).numpy()
    ours = [[row[f"p({name})"] for name in "abc"] for row in predictions(tmp_path, images)]
    assert np.array(ours) == pytest.approx(theirs, abs=0.01)

    card.save_preprocessor(tmp_path)
    assert_same_pixels(card, pixels_of(transformers.AutoImageProcessor.from_pretrained(tmp_path)))


@pytest.mark.parametrize(
    "settings",
    [
        {"rescale_offset": True, "rescale_factor": 1 / 127.5},
        {"do_normalize": False, "include_top": False, "do_rescale": False},
        {"do_center_crop": True, "crop_size": {"height": 40, "width": 40}},
        {"resample": 1},
    ],
)
def test_a_processors_options_are_heeded(settings):
    processor = transformers.EfficientNetImageProcessor(size=SQUARE, **settings)
    assert_same_pixels(pretrained.with_processor(BLANK, processor, "it"), pixels_of(processor))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Perceiver", {}),
        ("ImageGPT", {"clusters": np.eye(3).tolist()}),
        ("Siglip2", {}),
        ("ViT", {"size": {"height": 32, "width": 48}}),
        ("ViT", {"do_resize": False}),
        ("Bit", {"do_center_crop": False}),
    ],
)
def test_a_processor_that_cannot_be_matched_is_refused(kind, settings):
    with pytest.raises(InputError, match="it prepares images in a way that this recipe can't repeat"):
        pretrained.with_processor(BLANK, getattr(transformers, f"{kind}ImageProcessor")(**settings), "it")


def test_each_kind_of_timms_weights_gets_timms_pixels():
    configs = (timm.get_pretrained_cfg(name).to_dict() for name in timm.list_pretrained())
    square = (each for each in configs if each["input_size"][1] == each["input_size"][2] <= 256)
    kinds = {(each["crop_mode"], each["crop_pct"], each["interpolation"]): each for each in square}
    rare = [
        {"input_size": (3, 48, 48), "crop_mode": mode, "crop_pct": crop}
        for mode in ("squash", "border")
        for crop in (0.9, 1.15)
    ]
    for config in [*kinds.values(), *rare]:
        transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
        assert_same_pixels(pretrained.with_timms_transform(BLANK, config, "it"), transform)
    with pytest.raises(InputError, match="can't repeat"):
        pretrained.with_timms_transform(BLANK, {"input_size": (3, 32, 48)}, "it")


@pytest.mark.parametrize(
    "name", ["resnet50.IMAGENET1K_V2", "efficientnet_v2_l.DEFAULT", "vgg16.IMAGENET1K_FEATURES"]
)
def test_torchvisions_weights_get_their_transforms_pixels(name, monkeypatch):
    architecture, _, tag = name.partition(".")
    monkeypatch.setattr(models, "get_model", lambda *_, **__: torch.nn.Identity())  # It would download them.
    assert_same_pixels(
        pretrained.load_pretrained(name)[0], models.get_model_weights(architecture)[tag].transforms()
    )


@pytest.mark.parametrize(("fit", "mode"), [("own", "border"), ("squash", "squash")])
def test_a_run_keeps_timms_crop_mode_for_timm(fit, mode, tmp_path):
    network = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": "border"})
    timm.models._hub.save_for_hf(network, tmp_path / "model", safe_serialization=True)
    flags = ["--preset", "finetune", "--model", f"local-dir:{tmp_path}/model", "--image-size", 32]
    flags += ["--data", write_photo_set(tmp_path / "data", 2, 1), "--max-steps", 1, "--fit", fit]
    train_recipe("imagenet", [*flags, "--out", tmp_path / "run"])
    again = timm.create_model(f"local-dir:{tmp_path}/run/final", pretrained=True)
    stated = timm.data.resolve_model_data_config(again)
    assert stated["crop_mode"] == mode
    assert_same_pixels(Card.load(tmp_path / "run/final"), timm.data.create_transform(**stated))


def test_classes_go_by_their_numbers_in_whatever_order_those_are_listed(tmp_path):
    names = [f"class {letter}" for letter in "lkjihgfedcba"]
    config = transformers.ResNetConfig(embedding_size=8, id2label=dict(enumerate(names)), **STAGES)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=SQUARE).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored, sort_keys=True))
    (ours,) = predictions(tmp_path, [image := smooth(40, 50)])
    theirs = transformers.pipeline("image-classification", str(tmp_path), device="cpu")(image, top_k=12)
    assert [ours[f"p({row['label']})"] for row in theirs] == pytest.approx(
        [row["score"] for row in theirs], abs=2e-3
    )
    assert pretrained.load_pretrained(str(tmp_path))[0].classes == names

    stored["id2label"]["12"] = stored["id2label"].pop("0")
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="no name for its class 0"):
        pretrained.load_pretrained(str(tmp_path))
