"""One of the short runs that `samestep verify` compares. It writes only into a scratch folder."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

from common.checking.cuts import dependence_on_the_cut
from common.checking.recorder import Recorder
from common.checking.records import Place, Record
from common.checking.tasks import task_of
from common.checking.verdicts import STEPS, STOP, Trial
from common.settings import Settings
from common.training import Stepper, Task, checkpoints, starting
from common.training.course import Course
from common.training.fingerprints import digest_of
from common.training.planning import make_plan
from common.training.progress import Progress, go_back_to, snapshot
from common.world import World


def take(module: str, trial: Trial, evaluates: bool, scratch: Path, settings: Settings, world: World) -> None:
    model, task = task_of(module, settings, world)
    plan, cutter = make_plan(task, settings, world.size)
    recorder = Recorder(task)
    stepper = starting.make_stepper(model, recorder.task, settings, world)
    recorder.watch(stepper)

    if trial == "resumed":
        state = checkpoints.newest(scratch, world)
        assert state
        progress = go_back_to(state, stepper, plan)
    else:
        recorder.note_weights("start")
        if evaluates:  # Before any step, so that a fault of training does not show as one of evaluation.
            _evaluate(task, stepper, recorder.record)
        # Near an epoch's end, so that the steps include its short last one and the next epoch's first.
        total = max(STEPS, Progress().with_length(settings, plan).total)
        progress = Progress(total, steps_in_epoch=max(0, len(plan.epoch(0)) - STOP - 1))

    course = Course(recorder.task, plan, cutter, stepper, progress)
    with course.loading() as shares:
        for share in islice(shares, STEPS - progress.step):
            recorder.end_step(
                course.take(recorder.begin_step(progress.step + 1, share), course.learning_rate())
            )
            if trial == "first" and progress.step == STOP:
                checkpoints.save(scratch, STOP, checkpoints.copy_to_cpu(snapshot(stepper, progress, plan)), 1)

    record = Record(dict(recorder.record.seen))  # The check of the cut is no part of the run.
    if trial == "first":
        if (
            settings.sharding().shard
        ):  # That check is in fp32, which the blocks of a sharded model may not be.
            plain = replace(settings, shard=False, shard_within_nodes=False)
            model, task = task_of(module, plain, world)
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
