"""The classifier: a network that takes bytes and normalises them on its own device."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from common.runtime.errors import InputError
from common.runtime.runs import model_folder
from common.training.exports import read_weights, save_weights
from common.training.heads import with_known_rows
from recipes.imagenet import zoo
from recipes.imagenet.card import TRANSFORMERS, Card
from recipes.imagenet.config import SMALL_RESNET, Config
from recipes.imagenet.phases import parse_phases
from recipes.imagenet.positions import resized_positions
from recipes.imagenet.small_resnet import has_shape, small_resnet

log = logging.getLogger(__name__)


class Classifier(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, card: Card, drop_path: float | None = None) -> None:
        super().__init__()
        self.card = card
        self.network = zoo.new_network(card, drop_path).to(memory_format=torch.channels_last)
        self.register_buffer("mean", 255 * torch.tensor(card.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(card.std).view(3, 1, 1)), persistent=False)

    def normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean).mul_(self.scale)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits(self.normalised(pixels))

    def logits(self, images: Tensor) -> Tensor:
        """Of normalised images."""
        output = self.network(images)
        return output if isinstance(output, Tensor) else output.logits

    def save(self, folder: Path) -> None:
        """Under the network's own names, so that its library loads the weights."""
        save_weights(self.network, folder)
        self.card.save(folder)
        if self.card.architecture.startswith(TRANSFORMERS):
            from recipes.imagenet.hugging_face import save_beside_weights

            save_beside_weights(self.network, self.card, folder)
        zoo.save_for_timm(self.network, self.card, folder)

    @classmethod
    def load(cls, folder: Path) -> "Classifier":
        """Opens what `save` wrote."""
        model = cls(card := Card.load(folder))
        model.take(read_weights(folder), card.classes, folder)
        return model

    def head(self) -> list[str]:
        """The network's names for whatever depends on the number of classes, in any architecture."""
        card = replace(self.card, classes=[*self.card.classes, ""])
        with torch.random.fork_rng(devices=[]):
            try:
                with torch.device("meta"):  # Only the shapes matter.
                    wider = zoo.new_network(card).state_dict()
            except RuntimeError:  # Some networks compute their sizes in tensors.
                wider = zoo.new_network(card).state_dict()
        return [name for name, own in self.network.state_dict().items() if own.shape != wider[name].shape]

    def take(
        self, weights: Mapping[str, Tensor], classes: list[str], source: str | Path, keeps_rows: bool = False
    ) -> None:
        """Loads weights that were trained on `classes`.

        If those are other ones, the head stays new, or with `keeps_rows` the rows of the new classes do.
        """
        own = self.network.state_dict()
        new = self.head() if classes != self.card.classes else []
        if new and keeps_rows:
            rows = with_known_rows(own, self.card.classes, {n: weights[n] for n in new}, classes)
            self.network.load_state_dict(rows, strict=False)
        wanted = [name for name in own if name not in new]
        weights = {
            name: resized_positions(name, weights[name], own[name].shape)
            for name in wanted
            if name in weights
        }
        for name in wanted:
            if name not in weights or weights[name].shape != own[name].shape:
                raise InputError(f"{source} has no {name} that fits images of {self.card.size} pixels")
        self.network.load_state_dict(weights, strict=False)

    @torch.no_grad()
    def check_sizes(self, training_sizes: Iterable[int] = ()) -> None:
        """Some networks take one size only, which should not come out at the last phase."""
        size = self.card.size
        shapes = {(side, side) for side in (*training_sizes, size)} | {
            (size, size + 32 * self.card.rectangular)
        }
        self.eval()
        for height, width in sorted(shapes):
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
                raise InputError(
                    f"--exact refuses {self.card.architecture}: {name} has no repeatable CUDA kernel"
                )


def starting_model(
    config: Config, classes: list[str], multi_label: bool = False
) -> tuple[Classifier, dict[str, Tensor]]:
    """Also returns the weights that it was given, if any."""
    size, weights = config.eval_size or config.image_size, {}
    if config.init_from:
        folder = model_folder(config.init_from)
        origin, weights = Card.load(folder), read_weights(folder)
        if origin.architecture != config.model.partition(".")[0] and not origin.options:
            log.warning(
                "--init-from brings its %s, which replaces --model %s", origin.architecture, config.model
            )
        elif config.model == SMALL_RESNET and not has_shape(origin, config):
            log.warning("--init-from brings its own network, which replaces that of --widths and --depth")
    elif config.model == SMALL_RESNET:
        origin = small_resnet(config, classes)
    elif config.pretrained or zoo.names_weights(config.model):
        origin, weights = zoo.pretrained(config.model, size)
    else:
        origin = Card(architecture=zoo.architecture_of(config.model), classes=classes)
    card = replace(origin, classes=classes, multi_label=multi_label, size=size)
    model = Classifier(card.viewed(config), config.drop_path)
    sizes = ", ".join(str(crop.size) for _, crop in parse_phases(config).values())
    log.info("%s, trained at %s pixels and scored at %d", origin.architecture, sizes, size)
    if weights:
        model.take(weights, origin.classes, config.init_from or config.model, bool(config.init_from))
    return model, weights
