"""The settings that say where a command computes, and their defaults for the hardware at hand."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta

from common.files import outputs
from common.files.store_paths import as_path
from common.files.text import read_text
from common.runtime.errors import InputError
from common.settings.kinds import Count, Free, Once, Whole, by_hardware, is_by_hardware, seconds

M = TypeVar("M", bound="Machine")

_USUAL_MEMORY = 16 * 2**30
"""A preset's device limits are for a card of this size."""

Launcher = Literal["auto", "python", "torchrun", "accelerate", "horovod"]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Who starts the processes, and where. None of this is part of a run."""

    launcher: Once[Launcher] = "auto"
    """What starts the processes. auto is torchrun for more than one, and plain Python for one."""
    nproc: Once[Count | None] = None
    """Processes on each node. Default: one for each visible GPU, else one."""
    nnodes: Once[str] = "1"
    """Number of nodes, each of which runs this command; or MIN:MAX, for an elastic torchrun job."""
    node_rank: Once[Whole | None] = None
    """Which node this is, from 0. Node 0 keeps the run folder."""
    master_addr: Once[str | None] = None
    """Node 0's name or address."""
    master_port: Once[Annotated[int, Meta(ge=1, le=65535)] | None] = None
    """A free port on node 0. Default: 29500, or under Slurm one of the job's own."""
    hosts: Once[str | None] = None
    """For Horovod: host:processes,host:processes, or a host file. It reaches them by ssh."""
    interface: Once[str | None] = None
    """The network interface between the nodes. Default: the one towards node 0."""
    max_restarts: Once[Whole | None] = None
    """How often torchrun restarts the ranks after a failure. Default: 0, or 3 for an elastic job."""
    accelerate_config: Once[Path | None] = None
    """Accelerate's config file. Default: the one that `accelerate config` wrote, if any."""
    hang_timeout: Once[str] = "30m"
    """End the job if no rank makes progress for this long."""
    dry_run: Once[bool] = False
    """Print the launcher's command, and run nothing."""

    @property
    def nodes(self) -> tuple[int, int]:
        """The least and the most."""
        match = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", self.nnodes)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"--nnodes is a number or a range such as 2:4, not {self.nnodes!r}")
        return int(match[1]), int(match[2] or match[1])

    @property
    def restarts(self) -> int:
        elastic = self.nodes[0] < self.nodes[1]
        return 3 * elastic if self.max_restarts is None else self.max_restarts

    @property
    def host_slots(self) -> dict[str, int]:
        return read_hosts(self.hosts) if self.hosts else {}

    @property
    def chosen_launcher(self) -> Launcher:
        """A flag that only one launcher has chooses it."""
        implied: Launcher = "horovod" if self.hosts else "accelerate" if self.accelerate_config else "auto"
        return implied if self.launcher == "auto" else self.launcher

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        seconds(self.hang_timeout, "--hang-timeout", least=1)
        launcher, (least, most) = self.chosen_launcher, self.nodes
        if launcher == "python" and max(self.nproc or 1, most) > 1:
            raise InputError("--launcher python runs one process; more need torchrun")
        for given, name, owner in (
            (self.hosts, "--hosts", "horovod"),
            (self.accelerate_config, "--accelerate-config", "accelerate"),
            (self.max_restarts or least < most, "--max-restarts, or a range of nodes,", "torchrun"),
        ):
            if given and launcher not in ("auto", owner):
                raise InputError(f"{name} is for --launcher {owner}")
        if least < most and not self.restarts:
            raise InputError("an elastic job goes on by restarting, so --max-restarts can't be 0")
        if launcher == "horovod" and (most > 1 or (self.hosts and self.nproc)):
            raise InputError("Horovod takes nodes and their processes as --hosts, not as --nnodes or --nproc")
        if most > 1 and (self.node_rank or 0) >= most:
            raise InputError(f"--node-rank counts from 0, so with {most} nodes it can't be {self.node_rank}")
        if most == 1 and self.node_rank:
            raise InputError("--node-rank needs --nnodes")


def read_hosts(hosts: str) -> dict[str, int]:
    """From `a:4,b:4`, or a file with such an entry, or Horovod's `a slots=4`, on each line."""
    in_file = ":" not in hosts and Path(hosts).is_file()
    entries = read_text(Path(hosts)).splitlines() if in_file else hosts.split(",")
    slots: dict[str, int] = {}
    for number, entry in enumerate(entries, 1):
        if not (entry := entry.partition("#")[0].strip()):
            continue
        match = re.fullmatch(r"(\w[\w.-]*)(?::|\s+slots=)([1-9]\d*)", entry)
        if not match or match[1] in slots:
            where = f"{hosts}, line {number}" if in_file else "--hosts"
            raise InputError(f"{where}: expected each host once, as name:processes, not {entry!r}")
        slots[match[1]] = int(match[2])
    if not slots:
        raise InputError(f"--hosts {hosts} names no host")
    return slots


@dataclass(frozen=True, kw_only=True)
class _WithData:
    """What every command that reads data takes."""

    cache_dir: Once[Path | None] = None
    """For prepared data. Default: $SAMESTEP_CACHE, else ~/.cache/samestep."""
    encoding: str | None = None
    """The encoding of the data's text files, such as cp1250. Default: UTF-8, or what a byte order mark
    says."""

    def __post_init__(self) -> None:
        # A store's address must lose its credentials before anything records it, also if a program gave it.
        if isinstance(data := getattr(self, "data", None), Path):
            object.__setattr__(self, "data", as_path(data))


@dataclass(frozen=True, kw_only=True)
class Machine(Launch, _WithData):
    """The settings of any command that computes: where, in what precision, and how much at a time."""

    device: Once[Literal["auto", "cpu", "cuda"]] = "auto"
    """Where to compute. auto is CUDA where there is a GPU."""
    precision: Literal["fp32", "bf16", "fp16"] = by_hardware("fp32")
    """The precision of the forward pass; weights stay fp32, and fp16 scales the loss. Default: the
    preset's, else bf16 on GPUs that have it, else fp32. A resume keeps its run's."""
    tf32: bool = False
    """On CUDA, stay in fp32, but round the factors of matrix products to 10 bits, as cuDNN does anyway."""
    threads: Free[Count | None] = None
    """CPU threads for each process. Default: its part of the job's cores, or 1 with --exact."""
    workers: Free[Whole] = by_hardware(0)
    """Loader processes for each rank. Default: on a GPU, the rank's cores less one, up to 16; else none."""
    device_batch: Free[Count | None] = None
    """The most rows in one forward pass. A larger step accumulates its gradient over several."""
    device_tokens: Free[Count | None] = None
    """The most tokens in one forward pass, padding included. A preset's follows the card's memory."""
    eval_batch: Free[Count] = 64
    """Rows in an evaluation batch, within --device-batch and --device-tokens."""


@dataclass(frozen=True, kw_only=True)
class _Applying(Machine):
    overwrite: bool = False
    """Also replace files that this command did not write, or that have changed since."""
    accept_new_code: bool = False
    """Use a run of your own recipe although its code has changed."""


@dataclass(frozen=True, kw_only=True)
class EvalSettings(_Applying):
    """Scores a trained model on labelled data."""

    data: Path
    """The data to score."""
    out: Path | None = None
    """A folder for results.json and predictions.jsonl. The results are printed in any case."""

    def check(self) -> None:
        super().check()
        if self.out:
            outputs.check_scores_folder(self.out, vars(self))


@dataclass(frozen=True, kw_only=True)
class PredictSettings(_Applying):
    """Applies a trained model to new input."""

    input: Path
    """What to predict from."""
    output: Path
    """Where the predictions go."""

    def check(self) -> None:
        super().check()
        outputs.check_beside_inputs(self.output, vars(self), "predict", "--output")


@dataclass(frozen=True, kw_only=True)
class PredictToFile(PredictSettings):
    """Applies a trained model to new input, and writes one file."""

    def check(self) -> None:
        super().check()
        if self.output.is_dir():
            raise InputError(f"--output takes a file, such as {self.output / 'out.jsonl'}, and not a folder")


@dataclass(frozen=True, kw_only=True)
class Pretrained:
    """Lets `eval` or `predict` take the recipe's name in place of a run. Their `folder` is then None."""

    FOR_MODEL: ClassVar[tuple[str, ...]] = ()
    """The settings that describe --model. A run has its own, so with one they are refused."""

    model: str | None = None
    """With the recipe's name in place of a run: a pretrained model to use as it is, by name or folder."""
    revisions: tuple[str, ...] = ()
    """That model's commit, tag or branch on the Hugging Face hub, as OWNER/NAME@REVISION. Default: the one in
    this machine's cache, else the newest."""


@dataclass(frozen=True, kw_only=True)
class PretrainedEncoder(Pretrained):
    """For a classifier or a tagger of texts."""

    FOR_MODEL: ClassVar[tuple[str, ...]] = ("rename_classes", "max_length")

    rename_classes: tuple[str, ...] = ()
    """The data's names for the classes or entity types of --model, as in NEGATIVE=0 POSITIVE=1."""
    max_length: Count = 512
    """The most tokens that --model reads at once, within its own limit."""


@dataclass(frozen=True, kw_only=True)
class ClassColumns:
    """What a classifier's predictions give beside the class."""

    top_k: Count | None = None
    """Add the N likeliest classes, as class_1, probability_1, class_2 and so on."""
    probabilities: bool = False
    """Add every class's probability, as p(NAME)."""

    @property
    def needs_probabilities(self) -> bool:
        return bool(self.top_k or self.probabilities)


@dataclass(frozen=True, kw_only=True)
class PackSettings(_WithData):
    """Writes a data set as tar shards, which `--data` takes in its place."""

    data: Path
    """The data to pack."""
    out: Path
    """A new folder for the shards."""

    def check(self) -> None:
        outputs.check_new_folder(self.out)


@dataclass(frozen=True)
class Gpu:
    name: str
    has_bf16: bool
    has_tensor_cores: bool
    memory: int = _USUAL_MEMORY
    """In bytes."""


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()
    """Each kind that the job's ranks compute on. A job on the CPU has none."""
    spare_cores: int = 0
    """How many cores this rank can give to loader workers."""

    @property
    def has_bf16(self) -> bool:
        return bool(self.gpus) and all(gpu.has_bf16 for gpu in self.gpus)


def fitted(settings: M, hardware: Hardware) -> M:
    """The settings with a value for each one that was left to the hardware."""
    # fp16 is never chosen: its range is too narrow for some models, such as T5. --tf32 is a kind of fp32.
    precision = "bf16" if hardware.has_bf16 and not settings.tf32 else "fp32"
    suiting: dict[str, Any] = {"precision": precision}
    if hardware.gpus:  # On a CPU, workers would take the cores that compute the step.
        # The mark stays, so that a loader may start fewer where shared memory is short.
        suiting["workers"] = by_hardware(hardware.spare_cores)
        # In steps of half the usual card, since cards of one size report a little more or less.
        halves = max(1, round(2 * min(gpu.memory for gpu in hardware.gpus) / _USUAL_MEMORY))
        for name in ("device_batch", "device_tokens"):
            suiting[name] = by_hardware(max(1, (getattr(settings, name) or 0) * halves // 2))
    changes = {name: value for name, value in suiting.items() if is_by_hardware(getattr(settings, name))}
    if (defaults := getattr(settings, "run_defaults", None)) is not None:
        changes["run_defaults"] = {"precision": precision, **defaults}
    return replace(settings, **changes)


def precision_advice(settings: Machine, hardware: Hardware) -> str | None:
    """What another precision would gain on these GPUs, if anything."""
    lacking = [gpu for gpu in hardware.gpus if not gpu.has_bf16]
    if settings.precision == "bf16" and lacking:
        return f"{lacking[0].name} only emulates bf16, which is slow. --precision fp16 suits it."
    if settings.precision != "fp32" or not hardware.gpus or (settings.tf32 and not lacking):
        return None
    if not lacking:
        return "in fp32, matrix products leave the tensor cores idle. --precision bf16 uses them."
    gain = "halve the activations' memory"
    if all(gpu.has_tensor_cores for gpu in hardware.gpus):
        gain += ", and use the tensor cores, whose peak rate is about 8 times that of fp32"
    return f"{lacking[0].name} has no bf16. --precision fp16 would {gain}."
