"""`train()`: a `Run` with validation, logs and saved models.

Every decision here rests on values that all ranks share, so all ranks take the same turns.
"""

import logging
import socket
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path

from torch import nn

from common.core import Step
from common.core.checkpoints import Saver
from common.runtime import logs, stopping
from common.runtime.errors import DiskFull, InputError, Planned, RunFailed, Stopped
from common.runtime.runs import holds_work
from common.settings import Settings
from common.settings.config_file import command_of
from common.settings.shared import TaskBuilt
from common.training import exports, hardware, starting
from common.training.diagnostics import Stragglers, profiled
from common.training.evaluation import summarise
from common.training.origins import keep_preprocessing
from common.training.planning import account_for_rows, make_plan, own_account
from common.training.run_folder import RunFolder
from common.training.starting import TaskRun, preview, refuse_unused
from common.training.step import StepResult
from common.training.task import Scores, Task
from common.training.tracking import Tracker, consumed_rows
from common.world import World

log = logging.getLogger(__name__)


def train(model: nn.Module, task: Task, settings: Settings, world: World) -> Path:
    """Trains, or goes on from where the run stopped, and returns the run folder. Every rank calls this.

    Raises Stopped, after saving, when a signal, `stop_at` or `time_limit` asks for it.
    """
    with own_account(), ExitStack() as stack:
        if settings.build_only:
            raise TaskBuilt(model, task)
        if settings.plan_only:  # `prepare` and `rows` come here only for a recipe without a `build_task`.
            raise Planned(preview(task, settings))
        # The command has done both, but a program may call this with settings of its own.
        settings.check()
        hardware.configure(settings.threads, settings.exact, settings.tf32)
        task = starting.with_all_inputs(task, settings, world)
        home = RunFolder(task.recipe, settings, task.inputs)
        if settings.resume_only:
            world.on_main(home.check_resumable)
        starting.check_task(task, settings)
        plan, cutter = make_plan(task, settings, world.size)
        home.check_ranks_agree(world)
        folder = home.path = world.from_main(home.path)
        if world.on_main(home.is_finished):
            log.info(
                "%s is finished already; its scores are in results.json. A new --out trains anew.", folder
            )
            return folder
        if is_new := not world.on_main(lambda: holds_work(folder)):
            if settings.refusal_if_new:
                raise InputError(settings.refusal_if_new)
            world.on_main(lambda: refuse_unused(task, settings))

        stack.enter_context(world.pulse.watched())
        if settings.sharding().shard:
            from common.training import sharding  # FSDP is slow to import.

            stack.enter_context(sharding.mixing_explained())
        world.on_main(lambda: stack.enter_context(home.claimed(task)))
        if world.is_main:
            stack.enter_context(logs.also_to(folder / "train.log"))
        log.info("run folder %s; %s in %s; %s", folder, world.device.type, settings.precision, world.engine)
        settings = starting.fit_to_machine(task, plan, cutter, settings, world)
        world.on_main(lambda: account_for_rows(folder, task, plan, settings))
        run = TaskRun(model, task, settings, world, (plan, cutter), is_new and not settings.fork)
        run.check_rows_agree()
        origin = run.restore(folder)
        if origin != folder:
            world.on_main(lambda: home.settle_fork(origin))
        world.on_main(lambda: keep_preprocessing(folder, task))
        done, total = run.progress.step, run.progress.total
        run.stepper.average.announce(done, total)
        command = command_of(task.recipe, settings, folder)
        tracker = Tracker(
            folder, origin, done, total, settings, world, task.length_unit, command, task.validation
        )
        stack.callback(tracker.close)
        if run.replica.auditor:
            run.replica.auditor.checkpoints = folder / "checkpoints"
        make_durable = tracker.journal.make_durable
        run.saver = Saver(folder / "checkpoints", settings.keep, make_durable, run.stepper.writers)
        stack.callback(run.saver.close)

        try:
            if not done and _has_baseline(run):
                # A stop waits for this and step 1, or a short --time-limit would never get a run begun.
                with run.stepper.evaluating():
                    tracker.note_baseline(summarise(_validation_scores(task)))
            scores = _catch_up(run, tracker, folder)
            if not _is_done(run):
                scores = _take_steps(run, tracker, folder)
        except (Stopped, RunFailed):
            if not (folder / "report.html").exists():  # One with scores and pictures is worth more.
                tracker.report(run.progress.step, {}, None)
            raise
        try:
            # If no step ran, ignore stop signals, so that the final evaluation finishes.
            with stopping.interruptible(run.progress.step > done), run.stepper.evaluating():
                exports.finish(folder, run.stepper, task, run.progress.step, scores, tracker)
        except stopping.Interrupted:
            message = f"stopped while scoring the final model. The same command finishes {folder}."
            raise Stopped(message) from None
        for sentence in tracker.against_baseline():
            log.info("%s", sentence)
    return folder


def _catch_up(run: TaskRun, tracker: Tracker, folder: Path) -> dict[str, Scores]:
    """Makes up for a validation that a stop has cut short, and returns its scores."""
    step, scores = run.progress.step, {}
    if run.progress.validation_is_due:
        scores = _validate(run, folder)
        tracker.add_scores(step, summarise(scores))
        run.save_together(wait=True)
    if run.settings.stop_at and run.settings.stop_at <= step and not _is_done(run):
        run.save_together(wait=True)
        raise Stopped(f"the run is at step {step} already. Leave out --stop-at to go on.")
    return scores


def _take_steps(run: TaskRun, tracker: Tracker, folder: Path) -> dict[str, Scores]:
    """Trains to the end, or raises Stopped. Returns the scores of the last step's validation."""
    progress, settings, world = run.progress, run.settings, run.world
    stragglers = Stragglers(world.gather(socket.gethostname()))
    steps_left = min(progress.total, settings.stop_at or progress.total) - progress.step
    profiles = settings.profile and world.is_main
    profiling = profiled(folder, steps_left, world.device) if profiles else nullcontext(lambda: None)
    with closing(run.steps()) as steps, profiling as mark_step:
        began = time.monotonic()
        for step in steps:
            result = _take(run, step, tracker, folder, began)
            stop_is_requested, save_is_requested = result.requests
            stragglers.step(step.share.count, result.rank_seconds)
            mark_step()

            # A stop or a full disk may cut a validation short. It then stays due for the resume.
            validates = progress.validation_is_due = _validation_comes_now(run)
            scores, full_disk = {}, None
            if validates and not stop_is_requested:
                try:
                    with suppress(stopping.Interrupted), stopping.interruptible():
                        scores = _validate(run, folder)
                except DiskFull as error:
                    full_disk = error
            _log(run, step, result, validates, scores, tracker)

            stops = stop_is_requested or progress.validation_is_due or step.number == settings.stop_at
            if stops or _is_done(run):
                break
            if save_is_requested or _comes_every(settings.save_every, step.number):
                run.save_together(wait=False)
            began = time.monotonic()

    # The checkpoint comes first, since it is worth more than what could not be written.
    run.save_together(wait=True)
    tracker.say_expected_time(progress.total if _is_done(run) else progress.step)
    if full := world.from_main(full_disk or tracker.journal.failure):
        raise DiskFull(f"{full} The checkpoint of step {progress.step} is saved.")
    if not _is_done(run):
        raise Stopped(
            f"stopped after step {progress.step} of {progress.total}. The same command resumes {folder}."
        )
    if progress.step < progress.total:
        log.info(f"stopping early: {progress.validations_since_best} validations in a row without a new best")
        run.stepper.average.report_early_end()
    return scores


def _take(run: TaskRun, step: Step, tracker: Tracker, folder: Path, began: float) -> StepResult:
    """Takes a step, and notes its rows and its time, which counts from `began`."""
    share, lengths, waited = step.share, run.plan.lengths, time.monotonic() - began
    step.requests[0] |= tracker.journal.failure is not None  # A log that can't be written asks for a stop.
    most_rows = max((len(part.draws) for part in share.micro_batches.values()), default=0)
    with hardware.out_of_memory_explained(most_rows, run.settings.micro_batches, folder):
        result = run.take(step)
    if step.number == 1:
        run.replica.check_weights_agree()
    tokens = 0 if lengths is None else int(lengths[share.step.rows].sum())
    tracker.step(step.number, len(share.step), time.monotonic() - began, waited, result, tokens)
    if run.settings.trace:
        tracker.trace(step.number, consumed_rows(share, run.world))
    return result


def _has_baseline(run: TaskRun) -> bool:
    task = run.task
    keeps_head = run.settings.init_from and not task.added
    return bool(task.validation and (keeps_head if task.baseline is None else task.baseline))


def _validation_scores(task: Task) -> dict[str, Scores]:
    assert task.validation
    return {name: task.evaluations[name]() for name in (task.validation.name, *task.validation.others)}


def _validate(run: TaskRun, folder: Path) -> dict[str, Scores]:
    """Scores the validation sets, and saves best/ if this step has earned it."""
    task, progress, world, validation = run.task, run.progress, run.world, run.task.validation
    assert validation
    with run.stepper.evaluating():
        scores = _validation_scores(task)
        summary = summarise(scores)
        # Rank 0's figure decides, so that no rank stops early on its own.
        merit = world.on_main(lambda: exports.merit(summary, validation))
        if progress.best_score is None or merit > progress.best_score:
            model = run.stepper.model
            with run.stepper.whole_on_main():
                world.on_main(lambda: exports.export_if_best(folder, model, task, progress.step, summary))
            progress.best_score, progress.validations_since_best = merit, 0
        else:
            progress.validations_since_best += 1
        progress.validation_is_due = False
    return scores


def _log(
    run: TaskRun, step: Step, result: StepResult, validates: bool, scores: dict[str, Scores], tracker: Tracker
) -> None:
    number, is_done = step.number, _is_done(run)
    if number == 1 or _comes_every(run.settings.log_every, number) or is_done or validates or result.skipped:
        summary, lr = summarise(scores) if scores else None, run.learning_rate(number)
        tracker.record(number, step.epoch, lr, result, summary, run.progress.take_losses())
    # Only rank 0 has the report's clock, but sharded weights take every rank to evaluate.
    if scores and not is_done and run.world.from_main(tracker.report_is_due):
        with run.stepper.evaluating():
            tracker.report(number, scores, run.task.show)


def _validation_comes_now(run: TaskRun) -> bool:
    progress, every = run.progress, run.settings.eval_every
    at_interval = _comes_every(every, progress.step) if every else progress.steps_in_epoch == 0
    return run.task.validation is not None and (at_interval or progress.step == progress.total)


def _is_done(run: TaskRun) -> bool:
    progress, patience = run.progress, run.settings.patience
    is_out_of_patience = patience is not None and progress.validations_since_best >= patience
    return not progress.validation_is_due and (progress.step == progress.total or is_out_of_patience)


def _comes_every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0
