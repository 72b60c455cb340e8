"""Where a run stands in its plan, and how it gets back there after a stop."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from common.data import Plan
from common.runtime.errors import InputError
from common.settings import Settings
from common.training.hardware import platform
from common.training.step import Stepper
from common.world import World

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """The same on every rank."""

    total: int = 0
    step: int = 0
    epoch: int = 0
    steps_in_epoch: int = 0
    best_score: float | None = None
    validations_since_best: int = 0
    validation_is_due: bool = False
    """A stop came before this step's validation had ended."""
    losses: dict[str, float] = field(default_factory=dict)
    """Of the steps since the last logged one. A checkpoint holds it, so that no stop hides a spike."""

    def note_loss(self, loss: float) -> None:
        if not math.isfinite(loss):  # Such a step gets a log entry of its own.
            return
        losses = self.losses
        losses["sum"], losses["steps"] = losses.get("sum", 0) + loss, losses.get("steps", 0) + 1
        if loss > losses.get("max", -math.inf):
            losses["max"], losses["max_step"] = loss, self.step

    def take_losses(self) -> dict[str, float]:
        """For a log entry."""
        losses, self.losses = self.losses, {}
        if not losses:
            return {}
        mean = losses["sum"] / losses["steps"]
        return {"loss_mean": mean, "loss_max": losses["max"], "loss_max_step": losses["max_step"]}

    def advance(self, plan: Plan) -> None:
        self.step, self.steps_in_epoch = self.step + 1, self.steps_in_epoch + 1
        if self.steps_in_epoch == len(plan.epoch(self.epoch)):
            self.epoch, self.steps_in_epoch = self.epoch + 1, 0

    def with_length(self, settings: Settings, plan: Plan) -> "Progress":
        """From this position to the end that the settings give, with no validation yet."""
        ahead = sum(len(plan.epoch(number)) for number in reversed(range(self.epoch, settings.epochs or 0)))
        total = settings.max_steps or self.step + ahead - self.steps_in_epoch
        return Progress(total, self.step, self.epoch, self.steps_in_epoch, losses=self.losses)


def snapshot(stepper: Stepper, progress: Progress, plan: Plan) -> dict[str, Any]:
    return {
        **stepper.state_dict(),
        "progress": asdict(progress),
        "plan": plan.identity,
        "layout": _layout(stepper.settings, stepper.world),
    }


def plan_changes(stored: Mapping[str, Any], plan: Plan) -> list[str]:
    """The parts of a checkpoint's plan that are otherwise now."""
    return [name for name, value in stored.items() if plan.identity[name] != value]


def go_back_to(state: Mapping[str, Any], stepper: Stepper, plan: Plan) -> Progress:
    """Loads a checkpoint of the run's own."""
    if changed := plan_changes(state["plan"], plan):
        raise InputError(
            f"the steps are not those of the checkpoint: the data's {' and '.join(changed)} changed"
        )
    stepper.load_state_dict(state)
    return Progress(**state["progress"])


def resume(state: Mapping[str, Any], stepper: Stepper, plan: Plan) -> Progress:
    """Loads a checkpoint of the run's own, and says what will differ on this hardware."""
    progress = go_back_to(state, stepper, plan)
    log.info("resuming after step %d of %d", progress.step, progress.total)
    before, now = state["layout"], _layout(stepper.settings, stepper.world)
    if before["cut"] != now["cut"]:
        log.info(
            "the number of micro-batches may have changed. Each step has the same rows as before, but dropout"
            " masks may differ."
        )
    if stepper.settings.exact and before["platform"] != now["platform"]:
        log.warning(
            "the run began on %s and is now on %s, so the bits may differ",
            before["platform"],
            now["platform"],
        )
    old, new = (layout["platform"].rpartition(" with torch ")[0] for layout in (before, now))
    if old != new:
        # CUDA hands out random numbers by thread, and how many threads a kernel has depends on the card.
        log.info(
            "the hardware was %s, and is now %s. The rows stay the same, but dropout masks may differ.",
            old,
            new,
        )
    return progress


def _layout(settings: Settings, world: World) -> dict[str, Any]:
    cut = (
        [settings.micro_batches]
        if settings.micro_batches
        else [world.size, settings.device_batch, settings.device_tokens]
    )
    return {"cut": cut, "platform": platform(world.device)}
