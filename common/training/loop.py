"""The one training loop."""

import logging
import socket
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from common.data import Cutter, Plan, Share, ShareLoader
from common.runtime import logs, stopping
from common.runtime.errors import InputError, Planned, RunFailed, Stopped
from common.settings import Settings
from common.training import exports, hardware, out_of_memory
from common.training.copies import Lookahead, copied_ahead
from common.training.evaluation import Scores, report_scores, summarise
from common.training.optimizers import learning_rate, make_optimizer
from common.training.planning import announce, make_plan, planned_ranks
from common.training.profiling import profiled
from common.training.progress import Progress, restore, snapshot
from common.training.rows import print_rows
from common.training.run_folder import RunFolder
from common.training.saver import Saver
from common.training.shared_memory import check_shared_memory, with_workers_that_fit
from common.training.step import Stepper
from common.training.stragglers import Stragglers
from common.training.task import Task
from common.training.tracking import Tracker
from common.training.utilisation import unused_ranks_advice
from common.world import World

log = logging.getLogger(__name__)

SAVE_SECONDS = 15 * 60


def train(model: nn.Module, task: Task, settings: Settings, world: World) -> Path:
    """Trains, or goes on from where the run stopped, and returns the run folder. Every rank calls this.

    Raises Stopped, after saving, when a signal, `stop_at` or `time_limit` asks for it.
    """
    run = RunFolder(task.recipe, settings, task.inputs)
    if settings.resume_only:
        world.on_main(run.check_resumable)
    if task.validation is None and settings.patience:
        raise InputError("--patience needs validation data; a test set chooses nothing")
    if task.validation is None and settings.eval_every:  # A preset may have set it.
        log.warning("there is no validation data, so --eval-every does nothing, and there will be no best/")
    plan, cutter = make_plan(task, settings, planned_ranks(settings) if settings.plan_only else world.size)
    if settings.rows_of:
        print_rows(settings.rows_of, plan, task, settings)
        raise Planned
    if settings.plan_only:
        announce(plan, cutter, in_full=True)
        _warn_of_unused_ranks(plan, cutter, task, on_gpus=True)
        steps = Progress().with_length(settings, plan).total
        raise Planned(f"ready to train {steps} steps, with no need of a network")
    run.check_ranks_agree(world)
    run.path = world.from_main(run.path)
    if world.on_main(run.is_finished):
        log.info("%s is finished already; its scores are in results.json", run.path)
        return run.path

    with world.pulse.watched(), ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(run.claimed()))
        if world.is_main:
            stack.enter_context(logs.also_to(run.path / "train.log"))
        log.info("run folder %s; %s in %s; %s", run.path, world.device.type, settings.precision, world.engine)
        first_batch = cache(partial(_first_batch, task, plan, cutter))
        settings = with_workers_that_fit(settings, first_batch, world)
        hardware.announce(settings, hardware.describe(world))
        announce(plan, cutter)
        _warn_of_unused_ranks(plan, cutter, task, on_gpus=world.device.type == "cuda")
        check_shared_memory(first_batch, settings.workers, world)

        model.to(world.device)
        stepper = Stepper(model, make_optimizer(model, settings), task.objective, settings, world)
        progress, origin = restore(run.path, stepper, plan)
        tracker = stack.enter_context(
            closing(
                Tracker(run.path, origin, progress.step, progress.total, settings, world, task.length_unit)
            )
        )
        saver = stack.enter_context(
            closing(Saver(run.path / "checkpoints", settings.keep, tracker.make_durable))
        )
        first_step = progress.step
        try:
            scores = _take_steps(run.path, task, stepper, plan, cutter, progress, tracker, saver)
        except (Stopped, RunFailed):
            if not (run.path / "report.html").exists():  # One with scores and pictures is worth more.
                tracker.report(progress.step, {}, None)
            raise
        try:
            # An invocation that has taken no step must get this done, or the run might never end.
            with stopping.interruptible(progress.step > first_step), stepper.average.applied():
                _finish(run.path, model, task, progress.step, scores, tracker, world)
        except stopping.Interrupted:
            raise Stopped(
                f"stopped while scoring the final model. The same command finishes {run.path}."
            ) from None
    return run.path


def _warn_of_unused_ranks(plan: Plan, cutter: Cutter, task: Task, on_gpus: bool) -> None:
    if advice := unused_ranks_advice(plan, cutter, on_gpus, task.length_unit):
        log.warning("%s", advice)


def _first_batch(task: Task, plan: Plan, cutter: Cutter) -> Any:
    first = cutter.cut(next(plan.steps()))[:1]
    return next(ShareLoader(task.dataset, task.collate, seed=0).batches(first)).batch


def _take_steps(
    folder: Path,
    task: Task,
    stepper: Stepper,
    plan: Plan,
    cutter: Cutter,
    progress: Progress,
    tracker: Tracker,
    saver: Saver,
) -> dict[str, Scores]:
    """Runs to the end. Returns the last step's validation, which need not be scored twice."""
    settings, world = stepper.settings, stepper.world

    def out_of_patience() -> bool:
        return settings.patience is not None and progress.validations_since_best >= settings.patience

    def save(wait: bool) -> None:
        world.on_main(lambda: saver.start(progress.step, snapshot(stepper, progress, plan)))
        if wait:
            world.on_main(saver.wait)

    scores: dict[str, Scores] = {}
    if progress.validation_is_due:
        scores = _validate(folder, stepper, task, progress)
        tracker.add_scores(progress.step, summarise(scores))
        save(wait=True)
    if progress.step == progress.total or out_of_patience():
        return scores
    if settings.stop_at and settings.stop_at <= progress.step:
        save(wait=True)
        raise Stopped(f"the run is at step {progress.step} already. Leave out --stop-at to go on.")

    steps = islice(plan.steps(progress.epoch, progress.steps_in_epoch), progress.total - progress.step)
    loader = hardware.loader_for(task.dataset, task.collate, settings.seed, settings, world.device)
    stragglers = Stragglers(world.gather(socket.gethostname()))
    steps_left = min(progress.total, settings.stop_at or progress.total) - progress.step
    profiles = settings.profile and world.is_main
    saved_at = step_began = time.monotonic()
    with (
        closing(loader.shares(steps, cutter.cut, world.rank, world.size)) as loaded,
        profiled(folder, steps_left, world.device) if profiles else nullcontext(lambda: None) as mark_step,
    ):
        shares = Lookahead(copied_ahead(loaded, world.device))
        for share in shares:
            waited = time.monotonic() - step_began
            lr = learning_rate(settings, progress.step + 1, progress.total)
            # After a save that failed in the background, the next one raises its error on every rank.
            requests = [stopping.requested(), time.monotonic() - saved_at > SAVE_SECONDS or saver.failed]
            most_rows = max((len(part.draws) for part in share.micro_batches.values()), default=0)
            with out_of_memory.explained(most_rows, settings.micro_batches, folder):
                result = stepper.step(share, lr, requests, shares.load_next)
            stop_requested, save_is_due = result.requests
            progress.advance(plan)
            step = progress.step
            stepper.average.update(step, progress.total)
            tokens = 0 if plan.lengths is None else int(plan.lengths[share.step.rows].sum())
            tracker.step(step, len(share.step), time.monotonic() - step_began, waited, result, tokens)
            stragglers.step(share.count, result.rank_seconds)
            mark_step()
            if settings.trace:
                tracker.trace(step, _consumed_rows(share, world))

            at_interval = (
                step % settings.eval_every == 0 if settings.eval_every else progress.steps_in_epoch == 0
            )
            validates = progress.validation_is_due = bool(task.validation) and (
                at_interval or step == progress.total
            )
            scores = {}
            if validates and not stop_requested:
                with suppress(stopping.Interrupted), stopping.interruptible():
                    scores = _validate(folder, stepper, task, progress)

            done = not progress.validation_is_due and (step == progress.total or out_of_patience())
            if step == 1 or step % settings.log_every == 0 or done or validates or result.skipped:
                tracker.record(step, share.step.epoch, lr, result, summarise(scores) if scores else None)
            if scores and not done and tracker.report_is_due:
                with stepper.average.applied():
                    tracker.report(step, scores, task.show)
            stop = stop_requested or progress.validation_is_due or step == settings.stop_at
            if done or stop or save_is_due or (settings.save_every and step % settings.save_every == 0):
                save(wait=done or stop)
                saved_at = time.monotonic()
            if done:
                break
            if stop:
                raise Stopped(
                    f"stopped after step {step} of {progress.total}. The same command resumes {folder}."
                )
            step_began = time.monotonic()
    if progress.step < progress.total:
        log.info(
            "stopping early: %d validations in a row without a new best", progress.validations_since_best
        )
    return scores


def _consumed_rows(share: Share, world: World) -> list[int]:
    """As the ranks loaded them and not as planned, so that the trace can show a fault."""
    mine = [part.draws for part in share.micro_batches.values()]
    loaded = [draws for theirs in world.gather(mine) for draws in theirs]
    pairs = [
        pair for draws in loaded for pair in zip(draws.positions.tolist(), draws.rows.tolist(), strict=True)
    ]
    return [row for _, row in sorted(pairs)]


def _validate(folder: Path, stepper: Stepper, task: Task, progress: Progress) -> dict[str, Scores]:
    assert task.validation
    model, world = stepper.model, stepper.world
    with stepper.average.applied():
        scores = {name: task.evaluations[name]() for name in (task.validation.name, *task.validation.others)}
        summary = summarise(scores)
        # Rank 0's figure decides, so that no rank stops early on its own.
        merit = world.on_main(partial(exports.merit, summary, task.validation))
        progress.validations_since_best += 1
        progress.validation_is_due = False
        if progress.best_score is None or merit > progress.best_score:
            progress.best_score, progress.validations_since_best = merit, 0
            world.on_main(lambda: exports.export_if_best(folder, model, task, progress.step, summary))
    return scores


def _finish(
    folder: Path,
    model: nn.Module,
    task: Task,
    step: int,
    known: dict[str, Scores],
    tracker: Tracker,
    world: World,
) -> None:
    world.on_main(lambda: exports.export(folder / "final", model, task, step))
    scores = {name: known.get(name) or evaluate() for name, evaluate in task.evaluations.items()}
    tracker.report(step, scores, task.show)
    results = {"step": step, "train_rows": len(task.dataset)}
    # results.json comes last: it marks the run as finished.
    world.on_main(lambda: report_scores(scores, folder, results | {"best": exports.best_so_far(folder)}))
    log.info("finished after step %d; the model is in %s", step, folder / "final")
