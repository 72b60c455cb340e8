"""The training settings that all recipes share. A field's type says whether a resume may change it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from common.files.revisions import by_name
from common.runtime.errors import InputError
from common.settings import kinds
from common.settings.kinds import Amount, Count, Fraction, Free, Hidden, Once, Whole, flag
from common.settings.machine import Machine


class TaskBuilt(BaseException):
    """Leaves a program's `main` with the model and the task that it has given to `train()`."""


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """A pattern is a parameter's or a module's name, in which * stands for any text."""

    layer_decay: Annotated[float, Meta(gt=0, le=1)] | None = None
    """Layer-wise learning rate decay: each block's rate is this times that of the block above it."""
    head_lr: Amount | None = None
    """The peak learning rate of the model's head. Default: --lr."""
    freeze: tuple[str, ...] = ()
    """Don't train the parameters or modules that match these patterns, such as 'bert.embeddings' or
    '*.layer.[0-5]'. A frozen BatchNorm keeps its statistics too."""
    lora_rank: Count | None = None
    """Train only LoRA adapters of this rank, and the head. Saved models have the adapters merged in."""
    lora_alpha: Amount | None = None
    """An adapter's output is multiplied by this over the rank. Default: twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Patterns for the layers that get an adapter, such as '*.query'. Default: the blocks' linear layers."""
    activation_checkpointing: Free[bool] = False
    """Compute each block again in the backward pass instead of keeping its activations: less memory, about
    a third more arithmetic, and the same result."""


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """For a model that does not fit one GPU with its gradients and optimizer state."""

    shard: Free[bool] = False
    """Spread the weights, gradients and optimizer state over the processes, by torch's FSDP2. With --exact
    it is part of the run; without, a resume may turn it on or off."""
    shard_within_nodes: Free[bool] = False
    """With --shard: give each node a whole model to spread over its own processes, so that only gradients
    cross the network."""


@dataclass(frozen=True, kw_only=True)
class Settings(Sharding, FineTuning, Machine):
    """A training run. Recipes add their own settings in a subclass."""

    ALTERNATIVES: ClassVar = (
        ("epochs", "max_steps"),
        ("global_batch", "max_tokens"),
        ("warmup", "warmup_steps"),
        ("ema", "average_last"),
    )
    """Giving one of a pair replaces the preset's other one."""
    PATHS: ClassVar[tuple[str, ...]] = ("model", "tokenizer")
    """Texts that are a name or a path. config.toml makes the paths absolute."""
    PATHS_FROM_DATA: ClassVar[tuple[str, ...]] = ()
    """Likewise, for files that are looked for in --data first."""
    EXACT_COMPILES: ClassVar[bool] = False
    """Whether --exact takes --compile. Every batch must have one shape, so that all ranks compile alike."""

    preset: Free[str | None] = None
    """The settings to start from. Default: laptop, or with --data the recipe's standard preset; for a
    pretrained translator, finetune."""
    config: Once[Path | None] = None
    """A TOML file of settings. It overrides the preset, and flags override it."""
    data: Free[Path | None] = None
    """The data set to train on. It may move between resumes. Default: the recipe's demo."""
    out: Once[Path | None] = None
    """The run folder. Default: under runs/, named from the settings."""
    init_from: Free[Path | None] = None
    """Start from this run's weights."""
    revisions: Free[tuple[str, ...]] = ()
    """The commit, tag or branch of each model from the Hugging Face hub, as OWNER/NAME@REVISION. Default: the
    run's own, and for a new run the one in this machine's cache, else the newest."""
    fork: Once[Path | None] = None
    """Go on from this run's last checkpoint and settings, in a new folder, with changes."""
    fork_step: Once[Whole | None] = None
    """Fork from the checkpoint of this step, or with 0 from the start. Default: the last one, or with
    --skip-steps the last one before those."""
    skip_steps: tuple[str, ...] = ()
    """Leave the weights as they are in these steps, such as 120-135. Later steps keep their rows."""
    exclude_rows: Free[Path | None] = None
    """A file with a training row's number or id a line. Steps go without those rows, and keep the others."""

    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    """Decides the order of the data, augmentation, dropout and new weights."""
    epochs: Count | None = None
    """How many passes over the data the run takes. The learning rate's schedule spans them."""
    max_steps: Count | None = None
    """The run's length in steps, instead of --epochs."""
    global_batch: Count | None = None
    """The batch size: rows in one optimizer step, over all processes together."""
    max_tokens: Count | None = None
    """The batch size in tokens, without padding, instead of --global-batch."""
    group_by_length: bool = False
    """Make steps of rows of like length: less padding, less random steps."""
    drop_last: bool = False
    """Leave out the rows of each epoch that don't fill a step."""
    micro_batches: Count | None = None
    """Split each step into this many forward and backward passes, shared among the GPUs. Dropout and
    BatchNorm then agree on any number of them. Default: one for each GPU."""
    exact: bool = False
    """Give bit-identical weights on any number of processes. Needs --micro-batches."""
    compile: bool = False
    """Train through torch.compile."""
    cuda_graphs: Free[bool] = True
    """On a GPU, replay each pass as a CUDA graph, once that has given the eager gradient."""

    optimizer: Literal["adamw", "sgd", "muon", "lamb"] = "adamw"
    """sgd has plain momentum. muon trains the hidden matrices, and leaves the rest to AdamW at the same
    learning rate. lamb is for large batches."""
    lr: Amount = 1e-3
    """The peak learning rate."""
    weight_decay: Amount = 0.01
    """Decoupled, as in AdamW; with sgd, an L2 penalty."""
    decay_norms: bool = False
    """Apply weight decay to biases and normalisation layers too."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's and LAMB's decay rates for the gradient's mean and variance."""
    eps: Amount = 1e-8
    """What AdamW and LAMB add to their denominator, so as not to divide by zero."""
    momentum: Fraction = 0.9
    """The momentum of sgd and muon."""
    clip: Amount = 1.0
    """The largest norm of a step's gradient. 0 turns clipping off."""
    schedule: Literal["linear", "trapezoid", "cosine", "step", "inverse-sqrt", "constant"] = "linear"
    """How the learning rate falls after the warm-up. trapezoid holds it for half of that time, and then
    falls linearly."""
    warmup: Fraction | None = None
    """The fraction of the run in which the learning rate rises linearly to --lr."""
    warmup_steps: Whole | None = None
    """The warm-up in steps, instead of --warmup."""
    milestones: tuple[Fraction, ...] = (1 / 3, 2 / 3)
    """The fractions of the run after which the step schedule drops."""
    milestone_factor: Amount = 0.1
    """What each drop multiplies the learning rate by."""

    ema: Fraction | None = None
    """Validate and save an exponential average of the weights, with this decay at each snapshot."""
    average_last: Count | None = None
    """Checkpoint averaging, instead of --ema: the final model is the mean of the last N snapshots."""
    average_every: Count = 1
    """Steps between the snapshots for --ema or --average-last."""

    eval_every: Count | None = None
    """Validate every N steps. Default: after each epoch."""
    metric: str | None = None
    """The validation metric that chooses best/. Default: the task's usual one."""
    patience: Count | None = None
    """End the run after this many validations in a row without a new best."""

    save_every: Free[Count | None] = None
    """Save a checkpoint every N steps. One is saved every 15 minutes in any case."""
    keep: Free[Count] = 2
    """How many of the newest checkpoints are kept."""
    log_every: Free[Count] = 10
    """Log every N steps."""
    trace: Free[bool] = False
    """Record each step's rows in trace.jsonl."""
    wandb: Free[str | None] = None
    """Also log to this Weights & Biases PROJECT or ENTITY/PROJECT."""
    wandb_samples: Free[bool] = False
    """Also send wandb the report's tables, pictures and sounds, which hold samples of your data."""
    tensorboard: Free[bool] = False
    """Also log to TensorBoard's files, in tensorboard/ in the run folder."""
    profile: Once[bool] = False
    """Write a torch.profiler trace of three early steps to profile.json in the run folder."""
    resume_only: Once[bool] = False
    """Fail instead of starting a new run if there is none to resume."""
    accept_new_code: Once[bool] = False
    """Resume a run of your own recipe although its code has changed."""
    plan_only: Once[bool] = False
    """Fetch the model, build the caches and print the plan, as `samestep prepare` does."""
    rows_of: Once[Count | None] = None
    """With --plan-only: print this step's rows instead, as `samestep rows` does."""
    stop_at: Once[Count | None] = None
    """Save and exit with 75 after this step."""
    time_limit: Once[str | None] = None
    """Save and exit with 75 after this time: seconds, or 45m, 12h, 2d, or H:MM:SS."""

    run_defaults: Hidden[dict[str, Any] | None] = field(default=None, compare=False)
    """What the preset and the hardware gave beneath the flags, for the run to record."""
    earlier_runs: Hidden[tuple[Path, ...]] = field(default=(), compare=False)
    """Runs that the same command began under other defaults. No new run silently takes the place of one."""
    refusal_if_new: Hidden[str | None] = field(default=None, compare=False)
    """Why the command may only resume a run, where it takes the data to tell whether it does."""
    build_only: Hidden[bool] = field(default=False, compare=False)
    """Makes `train()` raise `TaskBuilt`, which gets the task out of a program that has only a `main`."""

    def check(self) -> None:
        super().check()
        self.check_step()
        if self.sharding().shard and self.chosen_launcher == "horovod":
            raise InputError("Horovod can't --shard, which needs torch.distributed. Use another --launcher.")
        for first, second in self.ALTERNATIVES[:2]:
            if (getattr(self, first) is None) == (getattr(self, second) is None):
                raise InputError(f"give either {flag(first)} or {flag(second)}")
        if self.fork and self.out and self.fork.resolve() == self.out.resolve():
            raise InputError(f"--fork goes on in a new folder, so --out can't be {self.fork} itself")
        if self.fork_step is not None and not self.fork:
            raise InputError("--fork-step needs --fork")
        for text in self.skip_steps:
            kinds.step_range(text)
        if self.micro_batches and self.global_batch and self.device_batch:
            rows = -(-self.global_batch // self.micro_batches)
            if rows > self.device_batch:
                raise InputError(
                    f"--micro-batches {self.micro_batches} cuts a step into parts of about {rows} rows,"
                    f" more than --device-batch {self.device_batch}"
                )
        if self.rows_of and not self.plan_only:
            raise InputError("--rows-of trains nothing, so use `samestep rows RUN --step N`")
        if self.time_limit:
            kinds.seconds(self.time_limit)
        by_name(self.revisions)

    def check_step(self) -> None:
        """Checks what a `Stepper` needs. Its loop has a length and batches of its own."""
        for name, value in vars(self).items():
            # A sweep may give NumPy's numbers, which msgspec would refuse.
            plain = value.item() if getattr(value, "shape", None) == () else value
            with suppress(TypeError):  # A program's own setting may have a type that msgspec can't check.
                kinds.checked(type(self), name, plain, flag(name))
        tuning, sharding = self.fine_tuning(), self.sharding()
        if (tuning.lora_alpha is not None or tuning.lora_targets) and not tuning.lora_rank:
            raise InputError("--lora-alpha and --lora-targets need --lora-rank")
        if sharding.shard_within_nodes and not sharding.shard:
            raise InputError("--shard-within-nodes needs --shard")
        if self.exact and not self.micro_batches:
            raise InputError(
                "--exact needs --micro-batches K, because the bits depend on how a step is cut."
                " Choose the most processes that the run should keep busy."
            )
        if self.exact and self.compile and not self.EXACT_COMPILES:
            raise InputError("--exact refuses --compile: compiled kernels may give other bits")

    def fine_tuning(self) -> FineTuning:
        """The fine-tuning settings that the loop acts on. It leaves a redeclared one to the recipe."""
        return kinds.own_part(self, FineTuning)

    def sharding(self) -> Sharding:
        """Likewise for sharding."""
        return kinds.own_part(self, Sharding)

    def defining(self) -> dict[str, Any]:
        """The settings that are part of the run."""
        values = {name: value for name, value in vars(self).items() if self.defines_run(name)}
        # A recipe may have a setting of its own by that name.
        if self.__dataclass_fields__["shard"] is Sharding.__dataclass_fields__["shard"]:
            # A sharded step takes the gradient's norm and the update in another way, which rounds otherwise.
            values["shard"] = self.exact and self.shard
        # The order of a sum depends on the threads that share it.
        return values | {"threads": (self.threads or 1) if self.exact else None}

    def lasting(self) -> dict[str, Any]:
        """The settings that outlast an invocation."""
        return {
            name: each for name, each in vars(self).items() if "once" not in kinds.marks(type(self), name)
        }

    @classmethod
    def defines_run(cls, name: str) -> bool:
        """Whether a resume must keep the setting, by its type. `defining` adds two for an exact run."""
        return not {"free", "once"} & kinds.marks(cls, name)
