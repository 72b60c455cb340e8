"""What a recipe hands to the loop, and two helpers in making it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer

from common.core.state import Stateful
from common.data import Mixture, Phase, Purpose, key, seed_generators
from common.data.fetching import Collate, Indexable
from common.reports.page import Exhibit
from common.runtime.errors import InputError, suggest


@dataclass(frozen=True)
class Objective:
    """A loss made of named terms, each of which is a mean over the whole step.

    The recipe gives each micro-batch's sum and count, and the step divides by the count over all ranks. A
    mean of the micro-batches' means would depend on how the step is cut, and so on the hardware.
    """

    sums: Callable[..., Mapping[str, Tensor]]
    """From the model and a batch, each term's sum over the batch. It runs under autocast."""
    counts: Mapping[str, Callable[[Any], float]]
    """For each term, how many rows, tokens or frames a collated batch holds."""
    steady_shapes: bool = False
    """Most batches have one shape, so that --compile should make kernels for it and not for any."""
    metrics: Collection[str] = ()
    """The terms that are only logged, such as an accuracy. The others add up to the loss."""
    takes_step: bool = False
    """Call `sums(model, batch, step)`, with the step's number from 1."""
    graphed: bool = True
    """On a GPU, replay whole passes as CUDA graphs if they prove to allow it. A replay runs no Python."""
    moving_averages: Sequence[str] = ()
    """Patterns for the buffers that a pass moves towards its batch, such as a codebook. A step averages them
    over its micro-batches. Any other change of a float buffer is refused, except BatchNorm's and spectral
    norm's."""

    def __post_init__(self) -> None:
        if unknown := [name for name in self.metrics if name not in self.counts]:
            raise ValueError(f"the objective has the metric {unknown[0]!r}, but no count for it")
        if self.metrics and set(self.counts) == set(self.metrics):
            raise ValueError("all the objective's terms are metrics, so there is nothing to train on")


@dataclass(frozen=True)
class WholeStepObjective:
    """A loss in which the rows of a step interact, such as a contrastive one with in-batch negatives.

    It sees all the step's rows on any hardware, while memory holds one micro-batch's activations. That costs
    a second forward pass.
    """

    embed: Callable[[Any, Any], Mapping[str, Tensor]]
    """From the model and a batch, tensors with one entry for each row: embeddings, and labels if need be."""
    loss: Callable[..., Mapping[str, Tensor]]
    """From the model and those tensors for the whole step, each term as one number. It runs on every rank,
    outside autocast, and may use parameters of the model, such as a temperature."""
    metrics: Collection[str] = ()
    """The terms that are only logged. The others add up to the loss."""
    takes_step: bool = False
    """Call `loss(model, tensors, step)`, with the step's number from 1."""
    moving_averages: Sequence[str] = ()
    """As in `Objective`, for the buffers that `embed` changes."""


@dataclass(frozen=True)
class Validation:
    """How the best model is chosen, which also decides when `--patience` ends the run."""

    name: str
    """Which of the task's evaluations is scored during training."""
    metric: str
    """Which of its metrics decides."""
    lower_is_better: bool = False
    """True for a loss or an error rate."""
    others: Sequence[str] = ()
    """Further evaluations to score at the same time. The metric's mean over all then decides."""

    @classmethod
    def on(cls, sets: Iterable[str], metric: str, lower: Collection[str] = ("loss",)) -> Self | None:
        """Validates on all `sets`, or is None without any. `lower` names the metrics that should be low."""
        names = list(sets)
        return cls(names[0], metric, metric in lower, names[1:]) if names else None


@dataclass(frozen=True)
class Scores:
    """What one of a task's evaluations returns."""

    metrics: dict[str, float]
    predictions: Sequence[Mapping[str, Any]]
    """An object for each row, with `prediction`."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """For results.json, such as how a metric was computed."""
    also_as_text: bool = False
    """Write the predictions as a text file too, one on each line."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """For results.json and the report: what `by_class` gives."""

    def summary(self) -> dict[str, float]:
        return {"count": len(self.predictions), **self.metrics}


@dataclass(frozen=True)
class NamedRows:
    """Tensors whose rows stand for things with names, such as classes, tokens or speakers."""

    names: Sequence[str]
    tensors: Sequence[str]
    """By their names in the model's `state_dict`."""
    read: Callable[[Path], Sequence[str]] | None = None
    """Gives the names that a saved model has, if the recipe's own files hold them. Default: names.json."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """All that a recipe decides about a run. The optional fields change the loop's defaults."""

    recipe: str
    """The recipe's package, such as recipes.bert."""
    inputs: Mapping[str, str]
    """A digest of each thing that the run reads, under a name that does not depend on its path."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """The settings that do nothing with this data or model, each with the reason. A new run refuses them."""

    dataset: Indexable
    """The training rows. Each is loaded under a seed of its own."""
    collate: Collate | None = None
    """Makes a batch of a list of rows. Default: torch's."""
    lengths: ArrayLike | None = None
    """Each row's length, or its lengths on several sides, so that micro-batches need little padding."""
    length_unit: str = "tokens"
    """What the lengths count, for the log: tokens or frames."""
    weights: ArrayLike | Mixture | None = None
    """A `Mixture`, or a weight for each row, to draw with replacement. Default: each row once an epoch."""
    phases: Sequence[Phase] = ()
    """Changes of the batch or image size during the run."""
    repeats: int = 1
    """How often in succession a row is drawn, for repeated augmentation."""
    min_rows: int = 1
    """The least that a micro-batch may hold: 2 with BatchNorm."""

    objective: Objective | WholeStepObjective
    """The loss, and the metrics to log with it."""
    optimizer: Callable[[Any], Optimizer] | None = None
    """Makes the optimizer, once the model is on its device. Default: the one that the settings describe."""
    schedule: Callable[[int, int], float] | None = None
    """From the step (from 1) and the run's total, a factor on each parameter group's own learning rate.
    Default: the warm-up and decay that the settings describe."""
    after_step: Callable[[int, int], object] | None = None
    """Every rank calls it with the step and the total, after each step that has updated the weights."""
    state: Mapping[str, Stateful] = field(default_factory=dict)
    """What else checkpoints must hold, such as a teacher. It must be the same on every rank. Modules are
    moved to the device."""
    head: Sequence[str] = ()
    """Patterns for the names of the head's parameters, which get --head-lr and train beside LoRA."""
    blocks: Sequence[nn.Module] | None = None
    """The model's repeated blocks from input to output, for --shard, --layer-decay, LoRA and activation
    checkpointing. Default: found."""

    named_rows: Mapping[str, NamedRows] = field(default_factory=dict)
    """The weights' rows that --fork and --init-from match by name, under a kind such as "classes"."""
    save_preprocessing: Callable[[Path], None] | None = None
    """Writes what the recipe has learnt from the data, such as a tokenizer, for `kept_preprocessing` to give
    to a fork. Only rank 0 calls it."""
    loads_init_from: bool = False
    """The recipe has started the model from --init-from, and has that in `inputs`. Else the loop does."""
    added: Sequence[str] = ()
    """The parameters that given weights lacked, wholly or in some rows. They are trained beside LoRA too."""

    evaluations: Mapping[str, Callable[[], Scores]] = field(default_factory=dict)
    """All are scored on the final model, the first as `eval`. Every rank calls them."""
    shared_rows: Mapping[str, int] = field(default_factory=dict)
    """For each evaluation, how many of its rows are also trained on. The model card states it."""
    validation: Validation | None = None
    """Without it there is no best/."""
    baseline: bool | None = None
    """Validate before step 1 too, since the model comes with a trained head. That never chooses best/.
    Default: with --init-from, unless some weights are new."""
    export: Callable[[Path], None]
    """Writes the model, with all that prediction needs, into a folder. Only rank 0 calls it."""
    exported_part: str = ""
    """The submodule that `export` saves, if the model is a wrapper around it. LoRA's adapter is for that."""
    reload: Callable[[Path], nn.Module] | None = None
    """Opens what `export` wrote, so that best/ is scored on the test sets too. Only rank 0 calls it."""
    show: Callable[[Scores | None], Iterable[Exhibit]] | None = None
    """Gives the report's and wandb's exhibits, from the first evaluation's scores. Only rank 0 calls it."""
    describe: Callable[[int], Iterable[object]] | None = None
    """A training row as the model sees it, such as its label and decoded text. The account and `samestep
    rows` print it, and a resume compares it for a sample of the rows, so keep it cheap, and keep its
    wording once runs are stored."""
    first_row: Sequence[object] = ()
    """For the account, in place of `describe(0)` if that gives texts as written and not their tokens."""
    row_id: Callable[[int], str] | None = None
    """A training row's `common.files.row_id`. Where predictions have the same as their `id`, and a `loss`,
    --folds ranks the likely mislabelled rows, and --exclude-rows takes that list."""


def choose_metric(given: str | None, usual: str, choices: Collection[str]) -> str:
    """Checks --metric, or gives the usual one. Call it early, to name a typo before the first step."""
    if given and given not in choices:
        raise InputError(f"--metric: there is no {given!r}. {suggest(given, choices)}")
    return given or usual


def seed_weights(seed: int) -> None:
    """Call it just before building the model, so that every rank and every resume builds the same one."""
    seed_generators(key(seed, Purpose.INITIAL_WEIGHTS))
