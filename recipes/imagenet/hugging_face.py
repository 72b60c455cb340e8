"""Image models of the transformers library, by their name on the Hugging Face hub or as a folder."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from common.files import pretrained
from recipes.imagenet.card import RESAMPLING, TRANSFORMERS, Card

_HINT = "--model takes torchvision's NAME, timm/NAME, hf-hub:OWNER/NAME for timm, or transformers' OWNER/NAME"


def load(source: str) -> tuple[Card, dict[str, Tensor]]:
    """A classifier, or an encoder such as DINOv2, whose head will be new."""
    with pretrained.loading(source, _HINT):
        offline: dict[str, Any] = {"local_files_only": Path(source).is_dir()}
        processor = transformers.AutoImageProcessor.from_pretrained(source, **offline).to_dict()
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **offline
        )
    body = f"{network.base_model_prefix}."
    pretrained.require_weights(source, [name for name in report["missing_keys"] if name.startswith(body)])
    config = network.config.to_dict()
    # The card has the classes, and the network is told of them when it is built.
    names = list(config.pop("id2label").values())
    for name in ("label2id", "_name_or_path", "transformers_version"):
        config.pop(name, None)

    resized = _side(processor["size"])
    size = _side(processor["crop_size"]) if processor.get("do_center_crop") else resized
    is_normalised = processor.get("do_normalize", True)
    card = Card(
        architecture=TRANSFORMERS + config["model_type"],
        options=config,
        classes=[] if report["missing_keys"] else names,
        size=size,
        # ConvNeXt's processor, which ResNets use too, crops only small images.
        crop=min((processor.get("crop_pct") if size < 384 else None) or size / resized, 1.0),
        interpolation="bilinear" if processor.get("resample") == RESAMPLING["bilinear"] else "bicubic",
        mean=tuple(processor["image_mean"]) if is_normalised else (0.0,) * 3,
        std=tuple(processor["image_std"]) if is_normalised else (1.0,) * 3,
    )
    return card, {
        name: value for name, value in network.state_dict().items() if name not in report["missing_keys"]
    }


def new_network(card: Card, drop_path: float | None) -> nn.Module:
    """With random weights, and without a network connection: the card has all of the architecture."""
    options: dict[str, Any] = card.options | {"id2label": dict(enumerate(card.classes))}
    options["label2id"] = {name: number for number, name in enumerate(card.classes)}
    options["problem_type"] = (
        "multi_label_classification" if card.multi_label else "single_label_classification"
    )
    for name, value in {"image_size": card.size, "drop_path_rate": drop_path}.items():
        if name in options and value is not None:
            options[name] = value
    config = transformers.AutoConfig.for_model(**options)
    return transformers.AutoModelForImageClassification.from_config(config, dtype=torch.float32)


def save_beside_weights(network: Any, card: Card, folder: Path) -> None:
    """What transformers needs to open the folder, and to crop images as the recipe does."""
    network.config.save_pretrained(folder)
    card.save_preprocessor(folder)


def _side(size: dict[str, int]) -> int:
    return size.get("shortest_edge") or size["height"]
