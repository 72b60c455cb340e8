"""The ImageNet recipe's settings and presets."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from common.images import Bits, LabelOptions, PackOptions, ReadOptions, Side, SplitOptions
from common.runtime import InputError, suggest
from common.settings import (
    Amount,
    ClassColumns,
    Count,
    EvalSettings,
    Fraction,
    Free,
    PredictToFile,
    Recipe,
    Settings,
)

SMALL_RESNET = "small-resnet"

Share = Annotated[float, Meta(gt=0, le=1)]


@dataclass(frozen=True)
class Crop:
    """How a phase cuts its training images."""

    size: int
    min_scale: float


@dataclass(frozen=True, kw_only=True)
class ViewOptions:
    fit: Literal["own", "squash", "pad"] = "own"
    """How an image becomes a square. squash and pad show all of it, in training too. own keeps the model's
    own way, which is mostly a crop of the centre, and crops at random in training."""
    eval_size: Side | None = None
    """The side of a validation image. Default: the model's, or in training --image-size."""
    eval_crop: Share | None = None
    """The fraction of the shorter side that validation sees. Default: the weights' own, else 0.875."""
    rectangular: bool | None = None
    """Validate on the image's own aspect ratio, and not on its central square."""


@dataclass(frozen=True, kw_only=True)
class Config(SplitOptions, ViewOptions, Settings):
    """Trains on images in class folders, beside a table, in Parquet or tar files, or on a named set."""

    PATHS_FROM_DATA: ClassVar = ("labels",)

    model: str = "resnet50"
    """torchvision's NAME, timm/NAME or small-resnet. NAME.WEIGHTS, timm's hf-hub:OWNER/NAME and transformers'
    OWNER/NAME or folder start from those weights."""
    widths: tuple[Count, ...] = (32, 32, 64, 128, 192)
    """For small-resnet: the channels of the first convolution, and then of each stage."""
    depth: Count = 1
    """For small-resnet: the residual blocks in each stage."""
    whiten: bool = False
    """From scratch, fix the first convolution to whiten the training images' patches."""
    pretrained: bool = False
    """Start from the model's default weights, with a new head."""
    image_size: Side = 224
    """The side of a training image."""
    min_scale: Share = 0.08
    """The least fraction of an image's area that a training crop covers."""
    phases: tuple[str, ...] = ()
    """Progressive resizing, each as from=0.4,size=160,batch=2x,min-scale=0.2. See the recipe's README."""
    flip: bool = True
    """Mirror half of the images. Turn it off for text, or where left and right matter."""
    augment: Literal["none", "trivial"] = "none"
    """Augmentation beyond crops and flips. trivial is TrivialAugment's wide form."""
    erase: Fraction = 0.0
    """The chance that a rectangle is erased."""
    mixup: Amount = 0.0
    """Mixup's alpha, or 0 for none. With --cutmix too, each micro-batch gets one of the two."""
    cutmix: Amount = 0.0
    """CutMix's alpha, or 0 for none."""
    label_smoothing: Fraction = 0.0
    """The fraction of each training target that is spread evenly over the classes."""
    drop_path: Fraction | None = None
    """Stochastic depth: the chance that a row skips the last block, and less for earlier ones. Default: the
    architecture's own."""
    balance_classes: bool = False
    """Draw every class equally often, with replacement."""
    repeats: Count = 1
    """Repeated augmentation: an epoch draws 1/N of the images, each N times."""
    sync_bn: bool = False
    """On CUDA, take BatchNorm's statistics over all ranks. The run then depends on their number."""
    gpu_decode: bool = False
    """Decode and augment training JPEGs on the device."""
    store_cache: Free[Amount] = 0.0
    """With --data in an object store, keep up to this many GB of the training images in --cache-dir."""

    def check(self) -> None:
        super().check()
        if self.max_tokens or self.group_by_length:
            raise InputError("images have no lengths, so give --global-batch, without --group-by-length")
        if self.model != SMALL_RESNET and (self.widths, self.depth) != (Config.widths, Config.depth):
            raise InputError(f"--widths and --depth shape --model {SMALL_RESNET}, and not {self.model}")
        if len(self.widths) < 2:
            raise InputError("--widths takes the channels of the first layer, and of at least one stage")
        if self.exact and (self.sync_bn or self.gpu_decode):
            option = "--sync-bn" if self.sync_bn else "--gpu-decode"
            raise InputError(f"--exact refuses {option}, which is not shown to give the same bits")
        if self.sync_bn and not self.drop_last:
            raise InputError("--sync-bn needs --drop-last, since a short step could leave a rank out")
        rows = -(-max(batch for batch, _ in self.parsed_phases().values()) // (self.micro_batches or 1))
        if self.micro_batches and self.device_batch and rows > self.device_batch:
            raise InputError(
                f"a phase has micro-batches of {rows} images, over --device-batch {self.device_batch}"
            )

    def parsed_phases(self) -> dict[int, tuple[int, Crop]]:
        """Each phase's batch and crop, by its first epoch, or with --max-steps by the steps before it."""
        length, latest = self.epochs or self.max_steps or 1, -1.0
        batch = self.global_batch or 1
        usual = {"from": 0, "size": self.image_size, "batch": batch, "min-scale": self.min_scale}
        phases = {0: (batch, Crop(self.image_size, self.min_scale))}
        for text in self.phases:
            given = usual | _phase_values(text, usual)
            start, batch = given["from"], round(given["batch"])
            crop = Crop(round(given["size"]), given["min-scale"])
            if not latest < start < 1:
                raise InputError(f"--phases {text}: from is a fraction of the run, below 1 and rising")
            if not (batch >= 1 and 8 <= crop.size <= 4096 and 0 < crop.min_scale <= 1):
                raise InputError(f"--phases {text}: size is 8 to 4096, batch from 1, and min-scale up to 1")
            # In a very short run, the later of two phases that round alike wins, and the last always comes.
            phases[min(round(start * length), length - 1)], latest = (batch, crop), start
        return phases


def _phase_values(text: str, usual: dict[str, float]) -> dict[str, float]:
    """A size or batch such as 2x is a multiple of the `usual` one."""
    values: dict[str, float] = {}
    for part in text.split(","):
        name, _, value = part.strip().replace("_", "-").partition("=")
        if name not in usual:
            raise InputError(f"--phases {text}: a phase has no {name!r}. {suggest(name, usual)}")
        number = re.fullmatch(r"(\d{0,9}\.?\d+)(x?)", value[:20])
        if not number or name in values or (number[2] and name not in ("size", "batch")):
            raise InputError(f"--phases {text}: {name} takes one number")
        values[name] = float(number[1]) * (usual[name] if number[2] else 1)
    return values


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ReadOptions, ViewOptions):
    model: str | None = None
    """With `imagenet` in place of a run: a pretrained model, such as timm/resnet18.a1_in1k."""
    classes: Path | None = None
    """That model's classes, one at the start of each line, as in LOC_synset_mapping.txt."""
    bit_depth: Bits | None = None
    """How many bits of 16-bit images are in use. Default: the model's own."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(ModelOptions, LabelOptions, EvalSettings):
    """Scores a model on a folder of classes, or on a data set's val and test parts."""


@dataclass(frozen=True, kw_only=True)
class PredictConfig(ClassColumns, ModelOptions, PredictToFile):
    """Labels an image, or all images below a folder. The output is .jsonl, .csv or .tsv."""


def v1() -> Config:
    """torchvision's IMAGENET1K_V1 recipe, on 8 GPUs of 32 images."""
    return Config(
        optimizer="sgd",
        lr=0.1,
        weight_decay=1e-4,
        decay_norms=True,
        clip=0,
        schedule="step",
        epochs=90,
        global_batch=256,
        micro_batches=8,
    )


def v2() -> Config:
    """torchvision's IMAGENET1K_V2 recipe, on 8 GPUs of 128 images."""
    return replace(
        v1(),
        lr=0.5,
        weight_decay=2e-5,
        decay_norms=False,
        schedule="cosine",
        warmup=5 / 600,
        epochs=600,
        global_batch=1024,
        image_size=176,
        eval_size=224,
        eval_crop=224 / 232,
        augment="trivial",
        erase=0.1,
        mixup=0.2,
        cutmix=1.0,
        label_smoothing=0.1,
        repeats=4,
        # The source scales its 0.99998 by the images between two snapshots, over the epochs.
        ema=1 - 2e-5 * 1024 * 32 / 600,
        average_every=32,
    )


def fast() -> Config:
    """The sizes, batches and crops of "ImageNet in 18 minutes" on one machine, under one linear cycle."""
    return replace(
        v1(),
        lr=1.0,
        decay_norms=False,
        schedule="linear",
        warmup=0.075,  # Five epochs, of the first phase's large steps.
        epochs=35,
        global_batch=1024,
        precision="bf16",
        image_size=288,
        phases=(
            "from=0,size=0.444x,batch=4x",
            "from=0.4,size=0.778x,batch=1.75x",
            "from=0.915,min-scale=0.5",
        ),
        rectangular=True,
    )


def finetune() -> Config:
    """A pretrained ResNet-50 with a new head. It sees whole images, since a crop may lose what matters."""
    return Config(
        pretrained=True,
        fit="squash",
        lr=3e-4,
        global_batch=64,
        epochs=10,
        warmup=0.1,
        schedule="cosine",
        min_scale=0.35,
    )


def laptop() -> Config:
    """A ResNet-18 from scratch on small images, for a CPU."""
    return Config(
        model="resnet18",
        lr=2e-3,
        weight_decay=0.05,
        global_batch=64,
        epochs=16,
        warmup=0.15,
        image_size=96,
        min_scale=0.35,
        phases=("from=0,size=0.667x", "from=0.7"),
        label_smoothing=0.1,
    )


def quick() -> Config:
    """The least time to a good score from scratch: a narrow ResNet under Muon."""
    return Config(
        model=SMALL_RESNET,
        whiten=True,
        optimizer="muon",
        lr=2e-2,
        momentum=0.85,
        weight_decay=0.05,
        global_batch=64,
        epochs=16,
        warmup=0.05,
        image_size=112,
        min_scale=0.35,
        label_smoothing=0.1,
        drop_last=True,  # Muon moves as far on a few images as on a whole batch.
    )


PRESETS = {preset.__name__: preset for preset in (v1, v2, fast, finetune, laptop, quick)}
RECIPE = Recipe(PRESETS, "v1", EvalConfig, PredictConfig, PackOptions, on_cpu="quick")
