"""The short runs that `samestep verify` compares. Each notes a digest of everything in its steps."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from common.checking.probes import dependence_on_the_cut
from common.checking.verdicts import STEPS, STOP, Kind, Place, Record, Trial
from common.core import checkpoints
from common.core.pieces import whole
from common.core.replica import Replica
from common.data import Share
from common.data.ranks import digest_of
from common.data.shares import Collate
from common.settings import Settings
from common.training import Objective, Stepper, Task, starting
from common.training.planning import Progress
from common.world import World


def take(module: str, trial: Trial, evaluates: bool, scratch: Path, settings: Settings, world: World) -> None:
    """Takes one trial, and writes this rank's record into `scratch`."""
    model, task = starting.task_of(module, settings, world)
    recorder = _TaskRecorder(task)
    run = starting.TaskRun(model, recorder.task, settings, world)
    stepper, plan = run.stepper, run.plan
    recorder.watch(stepper)

    if trial == "resumed":
        state = checkpoints.newest(scratch, world)
        assert state
        run.load_state_dict(state)
    else:
        recorder.note_weights("start")
        if evaluates:  # Before any step, so that a fault of training does not show as one of evaluation.
            _evaluate(task, stepper, recorder.record)
        # Near an epoch's end, so that the steps include its short last one and the next epoch's first.
        total = max(STEPS, Progress().with_length(settings, plan).total)
        run.progress = Progress(total=total, steps_in_epoch=max(0, len(plan.epoch(0)) - STOP - 1))

    for step in run.steps(max_steps=STEPS):
        step.share = recorder.unwrapped(step.number, step.share)
        recorder.end_step(run.take(step).terms)
        if trial == "first" and step.number == STOP:
            checkpoints.save(scratch, STOP, checkpoints.copy_to_cpu(run.state_dict()), 1)

    record = Record(dict(recorder.record.seen))  # The check of the cut is no part of the run.
    if trial == "first":
        if settings.sharding().shard:  # That check needs fp32, and sharded blocks may be in bf16.
            plain = replace(settings, shard=False, shard_within_nodes=False)
            model, task = starting.task_of(module, plain, world)
            trained, stepper = stepper, starting.make_stepper(model, task, plain, world)
            stepper.load_state_dict(checkpoints.copy_to_cpu(trained.state_dict()))
        record.cut_fault = dependence_on_the_cut(stepper, task, next(plan.steps()))
    record.write(scratch / f"{trial}-{world.rank}.json")


def _evaluate(task: Task, stepper: Stepper, record: Record) -> None:
    """Scores the first set only, since the others usually go through the same code."""
    for name, evaluate in islice(task.evaluations.items(), 1):
        with stepper.evaluating():
            scores = evaluate()
        record.note(Place("count", 0, name), str(len(scores.predictions)))
        for row, prediction in enumerate(scores.predictions):
            record.note(Place("prediction", 0, str(row)), digest_of(prediction))
        for metric, value in scores.metrics.items():
            record.note(Place("metric", 0, metric), repr(value))


@dataclass
class _WithRowDigests:
    """A collate function. The digests travel with the batch, since it may be made in a worker."""

    collate: Collate

    def __call__(self, items: Any) -> dict[str, Any]:
        rows = list(map(digest_of, items)) if isinstance(items, list) else []
        return {"rows": rows, "batch": self.collate(items)}


class Recorder:
    """Notes a digest of everything that a step is made of, from each row to each weight."""

    def __init__(self) -> None:
        self.record = Record()
        self._number, self._is_in_a_pass = 0, False
        self._micro_batch: int | None = None
        self._calls: Counter[tuple[str, str]] = Counter()

    def watch_replica(self, replica: Replica, state: Mapping[str, Any]) -> None:
        replica.auditor = None  # It would stop at a fault that the comparison of trials explains better.
        self._model, self._state = replica.model, state
        # The outermost module has no name of its own.
        for prefix, root in {"model": replica.model, **state}.items():
            for name, module in root.named_modules(prefix=prefix) if isinstance(root, nn.Module) else ():
                if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                    module.register_forward_pre_hook(partial(self._on_input, name), with_kwargs=True)
                    module.register_forward_hook(partial(self._on_output, name))
        for name, parameter in replica.model.named_parameters(prefix="model"):
            if parameter.requires_grad:
                parameter.register_hook(partial(self.note_in_pass, "gradient", name))

    def note_weights(self, kind: Kind) -> None:
        model = self._model
        buffers = {name for name, _ in model.named_buffers(prefix="model", remove_duplicate=False)}
        # Buffers come first, since a pass has changed them before the optimizer changes a weight.
        stored = sorted(model.state_dict(prefix="model.").items(), key=lambda pair: pair[0] not in buffers)
        for name, tensor in stored:
            own_kind: Kind = "buffer" if name in buffers and kind == "weight" else kind
            self.record.note(Place(own_kind, self._number, name), digest_of(whole(tensor)))

    def begin_step(self, number: int, share: Share, row_digests: Mapping[int, list[str]]) -> None:
        self._number, note = number, self.record.note
        note(Place("plan", number, ""), digest_of(share.step.rows))
        for index, (draws, batch, _) in share.micro_batches.items():
            if len(digests := row_digests[index]) == len(draws):
                for row, position, digest in zip(draws.rows, draws.positions, digests, strict=True):
                    note(Place("row", number, str(row), index, int(position)), digest)
            note(Place("batch", number, "", index), digest_of(batch))

    def end_step(self, terms: Mapping[str, float]) -> None:
        self.end_pass()
        for name, value in terms.items():
            self.record.note(Place("loss", self._number, name), repr(value))
        self.note_weights("weight")
        for name, extra in self._state.items():
            self.record.note(Place("state", self._number, name), digest_of(extra.state_dict()))

    def begin_pass(self, micro_batch: int | None) -> None:
        self._micro_batch, self._is_in_a_pass = micro_batch, True
        self._calls.clear()

    def end_pass(self, *_: Any) -> None:
        """What a hook computes after this belongs to no micro-batch."""
        self._is_in_a_pass = False

    def _on_input(self, name: str, _: nn.Module, *inputs: Any) -> None:
        self.note_in_pass("input", name, inputs)

    def _on_output(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        self.note_in_pass("output", name, output)

    def note_in_pass(self, kind: Kind, name: str, value: Any) -> None:
        if self._is_in_a_pass:
            place = Place(kind, self._number, name, self._micro_batch, self._calls[kind, name])
            self._calls[kind, name] += 1
            self.record.note(place, digest_of(value))


class _TaskRecorder(Recorder):
    """Train its `task` in place of the recipe's, and pass each share through `unwrapped`."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        objective: Any = task.objective
        if isinstance(objective, Objective):
            objective = replace(objective, sums=partial(self._call, objective.sums, True))
        else:
            embed = partial(self._call, objective.embed, True)
            objective = replace(objective, embed=embed, loss=partial(self._call, objective.loss, False))
        collate = _WithRowDigests(task.collate or default_collate)
        self.task = replace(task, objective=objective, collate=collate)

    def watch(self, stepper: Stepper) -> None:
        self._stepper = stepper
        stepper.optimizer.register_step_pre_hook(self.end_pass)
        self.watch_replica(stepper.replica, self.task.state)

    def unwrapped(self, number: int, share: Share) -> Share:
        """Begins a step, and returns its share as the recipe's own collate function would have given it."""
        loaded = share.micro_batches
        parts = {index: part._replace(batch=part.batch["batch"]) for index, part in loaded.items()}
        on_device = {index: each["batch"] for index, each in share.on_device.items()}
        share = replace(share, micro_batches=parts, on_device=on_device)
        self.begin_step(number, share, {index: part.batch["rows"] for index, part in loaded.items()})
        return share

    def _call(self, function: Callable[..., Any], of_a_micro_batch: bool, *arguments: Any) -> Any:
        self.begin_pass(self._stepper.micro_batch if of_a_micro_batch else None)
        terms = function(*arguments)
        for name, term in terms.items():
            self.note_in_pass("term", name, term)
        return terms
