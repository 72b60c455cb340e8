"""The classifier, and the weights that it starts with: new ones, those of --model, or another run's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.images.networks import (
    TRANSFORMERS,
    Card,
    architecture_of,
    head_of,
    new_network,
    resized_positions,
    save_network,
)
from common.images.pretrained import Weights, load_pretrained, names_weights
from common.runtime import InputError
from common.runtime.runs import model_folder
from common.training import NamedRows, read_weights, start_from
from recipes.imagenet.config import SMALL_RESNET, Config, ViewOptions


class Classifier(nn.Module):
    """A network that takes bytes, and normalises them on its own device."""

    mean: Tensor
    scale: Tensor

    def __init__(self, card: Card, drop_path: float | None = None) -> None:
        super().__init__()
        self.card = card
        self.network = new_network(card, drop_path).to(memory_format=torch.channels_last)
        self.register_buffer("mean", 255 * torch.tensor(card.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(card.std).view(3, 1, 1)), persistent=False)
        self.head = [f"network.{name}" for name in head_of(self.network, card)]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits(self.normalised(pixels))

    def normalised(self, pixels: Tensor) -> Tensor:
        images = (pixels - self.mean).mul_(self.scale)
        return images.flip(1) if self.card.bgr else images

    def logits(self, normalised: Tensor) -> Tensor:
        output = self.network(normalised)
        return output if isinstance(output, Tensor) else output.logits

    def save(self, folder: Path) -> None:
        save_network(self.network, self.card, folder)

    @classmethod
    def load(cls, folder: Path) -> "Classifier":
        model = cls(card := Card.load(folder))
        model.take(read_weights(folder), card.classes, folder)
        return model

    @property
    def named_rows(self) -> dict[str, NamedRows]:
        return {"classes": NamedRows(self.card.classes, self.head, lambda folder: Card.load(folder).classes)}

    def take(self, weights: Mapping[str, Tensor], classes: list[str], source: str | Path) -> list[str]:
        """Loads a network's weights, which were trained on `classes`. Returns the names of what stays new."""
        own = self.network.state_dict()
        given = {
            f"network.{name}": resized_positions(name, value, own.get(name, value).shape)
            for name, value in weights.items()
        }
        # An encoder has no classes, and also lacks the layers that lead up to the head's last.
        lacking = [] if classes else [name for name in self.state_dict() if name not in given]
        may_be_new = [] if classes == self.card.classes else [*self.head, *lacking]
        return start_from(self, given, source, self.named_rows, {"classes": classes}, may_be_new)

    @torch.no_grad()
    def check_sizes(self, training_sizes: Iterable[int] = ()) -> None:
        """Tries each size now, since some networks take only one, which would show only in the last phase."""
        size = self.card.size
        widest = size, size + 32 * self.card.rectangular
        self.eval()
        for height, width in sorted({widest, *((side, side) for side in (*training_sizes, size))}):
            try:
                self(torch.zeros(1, 3, height, width, dtype=torch.uint8))
            except (RuntimeError, AssertionError, ValueError) as error:
                raise InputError(
                    f"{self.card.architecture} can't take images of {height} x {width} pixels: {error}\n"
                    "See --image-size, --eval-size, --phases and --rectangular."
                ) from None
        self.train()

    def check_repeatable_on_cuda(self) -> None:
        for name, layer in self.network.named_modules():
            if isinstance(layer, nn.AdaptiveAvgPool2d) and layer.output_size not in (1, (1, 1)):
                raise InputError(f"--exact refuses this model, since {name} has no repeatable CUDA kernel")


def viewed(card: Card, options: ViewOptions) -> Card:
    """The card with the evaluation size and crop that the flags give."""
    if options.fit != "own":
        whole = replace(card, size=options.eval_size or card.size, crop=1.0, rectangular=False)
        return replace(whole, crop_mode="squash" if options.fit == "squash" else "border")
    rectangular = card.rectangular if options.rectangular is None else options.rectangular
    size, crop = options.eval_size or card.size, options.eval_crop or card.crop
    return replace(card, size=size, crop=crop, rectangular=rectangular)


def unused_by_fit(options: ViewOptions) -> dict[str, str]:
    """The flags that shape a crop, where there is none."""
    names = ["min_scale", "eval_crop", "rectangular"]
    names += ["phases"] * any("scale" in phase for phase in getattr(options, "phases", ()))
    return dict.fromkeys(names * (options.fit != "own"), f"--fit is {options.fit}, and only --fit own crops")


def first_weights(config: Config) -> tuple[Card, Weights]:
    """The card and the weights of --init-from or --model. From scratch, there are no weights."""
    if config.init_from:
        if not ((folder := model_folder(config.init_from)) / Card.file_name).exists():
            raise InputError(f"--init-from: {folder} is no image classifier of this recipe")
        return Card.load(folder), read_weights(folder)
    is_pretrained = config.pretrained or names_weights(config.model)
    if config.model.partition(".")[0] == SMALL_RESNET:
        if is_pretrained:
            raise InputError(f"{SMALL_RESNET} has no pretrained weights. Name another --model for those.")
        # It is transformers' ResNet, since torchvision's class offers no choice of widths.
        options = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}
        options |= {"layer_type": "basic", **_small_shape(config)}
        return Card(architecture=TRANSFORMERS + "resnet", options=options, classes=[], rounds_down=True), {}
    if is_pretrained:
        return load_pretrained(config.model, config.eval_size or config.image_size)
    return Card(architecture=architecture_of(config.model, SMALL_RESNET), classes=[]), {}


def unused_beside(origin: Card, config: Config) -> dict[str, str]:
    """The flags that do nothing beside given weights. One that only says what those are like is no fault."""
    unused = {"whiten": "given weights are left as they are"} if config.whiten else {}
    if not config.init_from:
        return unused | ({} if config.pretrained else {"pretrained": "--model names its weights"})
    is_small = config.model == SMALL_RESNET and origin.options.get("layer_type") == "basic"
    names = ["pretrained"] * config.pretrained
    names += [] if is_small or config.model == origin.architecture else ["model"]
    names += [] if _small_shape(config).items() <= origin.options.items() else ["widths", "depth"]
    return unused | dict.fromkeys(names, f"--init-from brings its own network, {origin.architecture}")


def _small_shape(config: Config) -> dict[str, Any]:
    stem, *stages = config.widths
    return {"embedding_size": stem, "hidden_sizes": stages, "depths": [config.depth] * len(stages)}
