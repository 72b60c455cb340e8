"""The steps of a run in turn: all that decides its weights, and nothing that logs, validates or saves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice

from common.data import Cutter, Draws, Plan, Share
from common.training import hardware
from common.training.copies import Lookahead, copied_ahead
from common.training.left_out import LeftOut
from common.training.optimizers import learning_rate
from common.training.progress import Progress
from common.training.step import Stepper, StepResult
from common.training.task import Task


@dataclass
class Course:
    """The loop, `samestep replay` and `samestep verify` all train through this."""

    task: Task
    plan: Plan
    cutter: Cutter
    stepper: Stepper
    progress: Progress

    @contextmanager
    def loading(self) -> Iterator[Lookahead]:
        """This rank's micro-batches of each step that is left."""
        task, progress, settings, world = self.task, self.progress, self.stepper.settings, self.stepper.world
        planned = islice(
            self.plan.steps(progress.epoch, progress.steps_in_epoch), progress.total - progress.step
        )
        left_out = LeftOut(settings, len(task.dataset), task.min_rows)
        steps = (left_out.applied(number, step) for number, step in enumerate(planned, progress.step + 1))
        loader = hardware.loader_for(task.dataset, task.collate, settings.seed, settings, world.device)
        with closing(loader.shares(steps, self._cut, world.rank, world.size)) as loaded:
            yield Lookahead(copied_ahead(loaded, world.device))

    def _cut(self, step: Draws) -> list[Draws]:
        return self.cutter.cut(step) if step else []

    def learning_rate(self) -> float:
        """Of the next step."""
        step, total, peak = self.progress.step + 1, self.progress.total, self.stepper.updater.peak_lr
        if self.task.schedule:
            return peak * float(self.task.schedule(step, total))
        return learning_rate(self.stepper.settings, step, total, peak)

    def take(
        self,
        share: Share,
        lr: float,
        requests: Sequence[bool] = (),
        load_next: Callable[[], object] | None = None,
    ) -> StepResult:
        """Takes the next step. The arguments are those of `Stepper.step`."""
        progress = self.progress
        result = self.stepper.step(share, lr, requests, load_next)
        progress.advance(self.plan)
        progress.note_loss(result.loss)
        if self.task.after_step and not result.skipped:
            self.task.after_step(progress.step, progress.total)
        self.stepper.average.update(progress.step, progress.total)
        return result
