"""What comes before a run's first step: checks, notices, its `TaskRun`; and `samestep prepare` and `rows`."""

import importlib
import logging
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import nn

from common.core import Run, Step, checkpoints
from common.data import Cutter, Draws, Plan, ShareLoader
from common.files.digest import digest_file
from common.files.results import table_line
from common.runtime.errors import InputError
from common.runtime.process import users_files
from common.runtime.runs import as_json, holds_work, last_state, model_folder, recorded_fork
from common.settings import Settings, flag
from common.settings.config_file import inherited_settings
from common.settings.kinds import field_defaults
from common.settings.shared import TaskBuilt
from common.training import exports, hardware
from common.training.base_weights import BaseWeights
from common.training.dashboards import summary_writer
from common.training.diagnostics import check_shared_memory, with_workers_that_fit
from common.training.fine_tuning import adapt_model, find_blocks, require_trained
from common.training.forking import fork
from common.training.graphs.passes import obstacle
from common.training.optimizers import learning_rate, make_optimizer
from common.training.origins import read_names, start_from
from common.training.planning import (
    LeftOut,
    Progress,
    announce,
    check_same_rows,
    described,
    make_plan,
    note_first_row,
    plan_changes,
)
from common.training.run_folder import RunFolder, predates_init_from
from common.training.step import Stepper, StepResult
from common.training.task import Task
from common.world import World

log = logging.getLogger(__name__)

_READ_BY: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizer": {
        "make_optimizer": ("optimizer", "betas", "eps", "momentum"),
        "make_optimizer|parameter_groups": ("lr", "weight_decay", "decay_norms", "head_lr", "layer_decay"),
    },
    "schedule": {"learning_rate": ("schedule", "warmup", "warmup_steps", "milestones", "milestone_factor")},
}
"""For each part that a Task may replace, the loop's public functions and the settings that they read."""


class TaskRun(Run):
    """The `Run` of a task: all that decides its weights, and nothing that logs or validates.

    `train()`, `samestep verify` and `samestep replay` all loop over its `steps` and `take` each.

    Args:
        planned: What `make_plan` has given, if it was called already.
        is_new: Whether to refuse what only a run that has begun may go on with.
    """

    progress: Progress

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        settings: Settings,
        world: World,
        planned: tuple[Plan, Cutter] | None = None,
        is_new: bool = False,
    ) -> None:
        task = _with_init_from(model, task, settings)
        self.task, self.settings = task, settings
        plan, cutter = planned or make_plan(task, settings, world.size)
        self.stepper = make_stepper(model, task, settings, world, is_new)
        loader = hardware.loader_for(task.dataset, task.collate, settings.seed, settings, world.device)
        self._set_up(self.stepper.replica, plan, cutter, loader)
        self.progress = Progress()
        self._left_out = LeftOut(settings, task)

    def steps(self, epochs: int | None = None, max_steps: int | None = None) -> Generator[Step]:
        """By default, up to `progress.total`. It is for the caller to act on each step's requests."""
        return self._loaded_steps(epochs, self.progress.total if max_steps is None else max_steps)

    def _rows_of(self, number: int, planned: Draws) -> Draws:
        return self._left_out.applied(number, planned)

    def _cut(self, step: Draws) -> list[Draws]:
        return self.cutter.cut(step) if step else []

    def learning_rate(self, number: int) -> float:
        total, peak = self.progress.total, self.stepper.updater.peak_lr
        if self.task.schedule:
            return peak * float(self.task.schedule(number, total))
        return learning_rate(self.settings, number, total, peak)

    def take(self, step: Step) -> StepResult:
        result = self.stepper.take(step, self.learning_rate(step.number))
        self.progress.note_loss(result.loss)
        if self.task.after_step and not result.skipped:
            self.task.after_step(step.number, self.progress.total)
        self.stepper.average.update(step.number, self.progress.total)
        return result

    def _writes(self) -> bool:
        return self.stepper.writers is not None

    def state_dict(self) -> dict[str, Any]:
        return self.stepper.state_dict() | self._place_in_plan()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to a checkpoint of the run's own."""
        if changed := plan_changes(state["plan"], self.plan):
            raise InputError(
                f"the steps are not those of the checkpoint: the data's {' and '.join(changed)} changed"
            )
        self.stepper.load_state_dict(state)
        self.progress = Progress(**state["progress"])

    def restore(self, folder: Path) -> Path:
        """Loads the run's newest checkpoint, else the forked run's. Returns the run that it came from."""
        if state := checkpoints.newest(folder / "checkpoints", self.world):
            self.load_state_dict(state)
            log.info("resuming after step %d of %d", self.progress.step, self.progress.total)
            self.note_changes_since(state["layout"])
            return folder
        # A fork that was killed before its first checkpoint is still a fork, whatever command starts it.
        if parent := self.settings.fork or self.world.on_main(lambda: recorded_fork(folder).get("parent")):
            self.progress = fork(folder, Path(parent), self.stepper, self.plan, self.task)
            return Path(parent)
        self.progress = Progress().with_length(self.settings, self.plan)
        return folder


def task_of(module_name: str, settings: Settings, world: World) -> tuple[nn.Module, Task]:
    """From the module's `build_task`, or else what its `main` gives to `train()`."""
    module = importlib.import_module(module_name)
    if hasattr(module, "build_task"):
        return module.build_task(settings, world)
    try:
        if hasattr(module, "main"):
            module.main(replace(settings, build_only=True), world)
    except TaskBuilt as built:
        model, task = built.args
        return model, task
    raise InputError(f"{module_name} has no build_task, and no main that gives its settings to train()")


def with_all_inputs(task: Task, settings: Settings, world: World | None = None) -> Task:
    """Adds the weights that the loop will load to what the run is known by."""
    if not settings.init_from or task.loads_init_from or "--init-from" in task.inputs:
        return task
    is_older = partial(predates_init_from, task.recipe, settings, task.inputs)
    if world.on_main(is_older) if world else is_older():
        return replace(task, loads_init_from=True)
    if not (file := model_folder(settings.init_from) / "model.safetensors").exists():
        raise InputError(f"--init-from: {file} is missing, and the recipe loads no other weights itself")
    return replace(task, inputs={**task.inputs, "--init-from": digest_file(file)})


def check_task(task: Task, settings: Settings) -> None:
    if task.validation is None and settings.patience:
        raise InputError("--patience needs validation data; a test set chooses nothing")
    if task.validation is None:
        log.info("there is no validation data, so there will be no best/")
    LeftOut(settings, task).note()  # It refuses rows that the data lacks.
    if settings.tensorboard:
        summary_writer()


def fit_to_machine(task: Task, plan: Plan, cutter: Cutter, settings: Settings, world: World) -> Settings:
    """Says how the run will use the machine. Returns the settings with a number of workers that fits it."""

    @cache
    def first_batch() -> Any:
        first = cutter.cut(next(plan.steps()))[:1]
        return next(ShareLoader(task.dataset, task.collate, seed=0).batches(first)).batch

    settings = with_workers_that_fit(settings, first_batch, world)
    hardware.announce(settings, hardware.describe(world))
    announce(task, plan, cutter, settings, on_gpus=world.device.type == "cuda")
    check_shared_memory(first_batch, settings.workers, world)
    return settings


def make_stepper(
    model: nn.Module, task: Task, settings: Settings, world: World, is_new: bool = False
) -> Stepper:
    if len(set(world.gather(settings.sharding()))) > 1:
        raise InputError("the nodes differ in --shard or --shard-within-nodes. Give every node the same.")
    blocks = find_blocks(model) if task.blocks is None else task.blocks
    added = _with_init_from(model, task, settings).added
    adapt_model(model, settings, task.head, blocks, added)
    if task.after_step and (base := BaseWeights.of(model)).names:
        log.info("after_step may change any weight, so checkpoints hold all, and no adapter is saved alone")
        base.names.clear()
    if is_new:
        require_trained(model, added)
    make: Callable[..., Stepper] = partial(Stepper, model)
    if settings.sharding().shard:
        from common.training import sharding  # FSDP is slow to import.

        make = partial(sharding.ShardedStepper, sharding.shard_model(model, blocks, settings, world))
    else:
        model.to(world.device)
    for module in task.state.values():
        if isinstance(module, nn.Module):
            module.to(world.device)
    usual = partial(make_optimizer, settings=settings, head=task.head, blocks=blocks, world=world)
    stepper = make((task.optimizer or usual)(model), task.objective, settings, world, task.state)
    stepper.replica.check()
    if world.device.type == "cuda" and getattr(task.objective, "graphed", True):
        # Each node has its own flags and cards, and all must sum their gradients in one way.
        if not all(world.gather(settings.cuda_graphs)):
            return stepper
        if reason := next(filter(None, world.gather(obstacle(model, task, settings, world))), None):
            log.info("going on without CUDA graphs: %s", reason)
        else:
            stepper.use_graphs()
    return stepper


def _with_init_from(model: nn.Module, task: Task, settings: Settings) -> Task:
    """Loads --init-from, unless the recipe has. The task that it returns has all that is `added`."""
    if not settings.init_from or task.loads_init_from:
        return task
    folder, rows = model_folder(settings.init_from), task.named_rows
    known = read_names(folder, rows)
    if nameless := [kind for kind in rows if kind not in known]:
        raise InputError(f"--init-from: {folder} does not name its {nameless[0]}, so they can't be matched")
    new = start_from(model, exports.read_weights(folder), folder, rows, known, task.head)
    return replace(task, added=[*task.added, *new], loads_init_from=True)


def preview(task: Task, settings: Settings) -> str:
    """Prints the plan, or with `rows_of` that step's rows. Returns the command's last words, if any."""
    task = with_all_inputs(task, settings)
    run = RunFolder(task.recipe, settings, task.inputs)
    if settings.resume_only:
        run.check_resumable()
    if not holds_work(run.path):
        refuse_unused(task, settings)
    ranks = sum(settings.host_slots.values()) or (settings.nproc or 1) * settings.nodes[1]
    plan, cutter = make_plan(task, settings, ranks)
    if settings.rows_of:
        _print_rows(settings.rows_of, run, plan, task, settings)
        return ""
    note_first_row(task)
    # A login node has no GPU, but the job that it prepares will.
    announce(task, plan, cutter, settings, on_gpus=True, in_full=True)
    return f"ready to train {Progress().with_length(settings, plan).total} steps, with no need of a network"


def _print_rows(step: int, run: RunFolder, plan: Plan, task: Task, settings: Settings) -> None:
    run.check_unchanged()
    check_same_rows(run.path, task, plan, settings)
    state, start = last_state(run.path), Progress()
    if plan_changes(state.get("plan", {}), plan):
        raise InputError(f"the recipe now plans other steps than {run.path} took. Has its code changed?")
    if fork := recorded_fork(run.path):
        if step <= fork["step"]:
            raise InputError(f"step {step} came before the fork, so ask {fork['parent']}")
        start = Progress(step=fork["step"], epoch=fork["epoch"], steps_in_epoch=fork["steps_in_epoch"])
    # --patience may have ended the run early.
    is_finished = state and (run.path / "results.json").exists()
    total = state["progress"]["step"] if is_finished else start.with_length(settings, plan).total
    if step > total:
        raise InputError(f"{run.path} has {total} steps, so there is no step {step}")

    epoch, before = start.epoch, start.steps_in_epoch + step - start.step - 1
    while before >= (steps := len(plan.epoch(epoch))):
        epoch, before = epoch + 1, before - steps
    left_out = LeftOut(settings, task)
    rows = left_out.applied(step, next(plan.steps(epoch, before))).rows.tolist()
    print(f"step {step}, in epoch {epoch}, has {len(rows)} rows", file=sys.stderr)
    try:
        for row in rows:
            print(table_line([row, *described(task, row)], "\t"), end="", flush=True)
    except BrokenPipeError:  # As after `| head`. Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def refuse_unused(task: Task, settings: Settings) -> None:
    """Refuses a new run's flag that would do nothing, since its record would say that it had been used.

    A flag is a value that is neither the preset's nor inherited from an earlier run.
    """
    if settings.run_defaults is None:  # A program has made these settings, and nothing lies beneath them.
        return
    earlier = [field_defaults(settings) | each for each in inherited_settings(settings)]
    beneath = [as_json(settings.run_defaults), *earlier]
    values = as_json(settings.lasting())
    for name, reason in [*task.unused.items(), *_unused_by_the_loop(task, settings), *_unread(task)]:
        if values.get(name) is not None and all(layer.get(name) != values[name] for layer in beneath):
            raise InputError(f"{flag(name)} would do nothing, since {reason}. Leave it out.")


def _unused_by_the_loop(task: Task, settings: Settings) -> Iterator[tuple[str, str]]:
    if not task.optimizer:
        unread = {"sgd": ["betas", "eps"], "muon": []}.get(settings.optimizer, ["momentum"])
        yield from dict.fromkeys(unread, f"--optimizer is {settings.optimizer}").items()
    if not task.schedule and settings.schedule != "step":
        reason = f"--schedule is {settings.schedule}"
        yield from dict.fromkeys(["milestones", "milestone_factor"], reason).items()
    if not (settings.ema or settings.average_last):
        yield "average_every", "there is no --ema or --average-last"
    if task.validation is None:
        yield from dict.fromkeys(["eval_every", "metric"], "there is no validation data").items()
    elif settings.metric != task.validation.metric:
        yield "metric", f"the recipe chooses best/ by {task.validation.metric}"


def _unread(task: Task) -> Iterator[tuple[str, str]]:
    """The settings of an optimizer or a schedule that the Task replaces, unless user code names them."""
    if not (replaced := [part for part in _READ_BY if getattr(task, part)]):
        return
    code = "\n".join(file.read_text(errors="replace") for file in users_files(task.recipe))
    for part in replaced:
        for readers, names in _READ_BY[part].items():
            for name in names:
                if not re.search(rf"\.{name}\b|\b({readers})\b", code):
                    yield name, f"the recipe has its own {part}, and no code of it reads `.{name}`"
