"""Makes a saved model of an unfinished run's newest checkpoint, for `eval`, `predict`, `export` and `load`.

A checkpoint holds only tensors, under the names that training gives them. So the recipe builds its task
again, as for a resume, and saves the model just as it would save final/. Nothing is written into the run.
"""

import logging
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from common.core import checkpoints
from common.files import account, revisions
from common.files.cards import write_model_card
from common.runtime import logs
from common.runtime.errors import InputError
from common.runtime.runs import CHECKPOINTS, CONFIG, MODEL_RECORD, is_checkpoints, read_record
from common.settings import Machine, Settings
from common.settings.config_file import read_config
from common.settings.recipes import settings_class
from common.training import exports
from common.training.planning import check_same_rows
from common.training.run_folder import RunFolder
from common.training.starting import TaskRun, task_of, with_all_inputs
from common.world import World

log = logging.getLogger(__name__)

_ALONE = World(torch.device("cpu"))


@contextmanager
def as_saved_model(
    folder: Path, package: str, world: World = _ALONE, machine: Machine | None = None
) -> Iterator[Path]:
    """For what `saved_model_of` has found: a saved model as it is, or a temporary one. Call on all ranks."""
    if not is_checkpoints(folder):
        yield folder
        return
    run, cache_dir = folder.parent, machine.cache_dir if machine else None

    def save(up_to: int) -> tuple[Path, int]:
        scratch = stack.enter_context(TemporaryDirectory(prefix="samestep-", ignore_cleanup_errors=True))
        saved, kind = Path(scratch, run.resolve().name, "model"), settings_class(package)
        # As in `prepare`, a recipe then does without the GPUs that its settings ask for.
        here: dict[str, Any] = {"out": run, "cache_dir": cache_dir, "plan_only": True}
        settings = kind(**read_config(run / CONFIG, kind) | here)
        log.info("building the model of %s again, to open its checkpoint", run)
        try:
            # The recipe's notes, such as that its head is new, are not true of the checkpoint.
            with logs.quietly(), account.apart(), revisions.pinned(settings.revisions):
                _save(run, package, settings, up_to, saved)
        except InputError as error:
            best = f", or use {shlex.quote(str(run / 'best'))}" * (run / "best").exists()
            raise InputError(
                f"{run} is unfinished, and opening its checkpoint takes the data and the model that it began"
                f" with: {error}\nIf they have moved, resume the run once with their new places and"
                f" --stop-at 1{best}."
            ) from None
        return saved, read_record(saved / MODEL_RECORD)["step"]

    with ExitStack() as stack:
        saved, step = world.on_main(lambda: save(checkpoints.newest_step(folder)))
        # Another node has a temporary folder of its own, and the run may have gone on meanwhile.
        saved, own_step = (saved, step) if saved.exists() else save(step)
        if own_step != step:
            raise InputError(f"this node lacks the checkpoint of step {step} in {folder}")
        yield saved
        world.gather(None)  # Rank 0 keeps the folder until all are done with it.


def _save(run: Path, package: str, settings: Settings, up_to: int, out: Path) -> None:
    model, task = task_of(f"{package}.train", settings, _ALONE)
    task = with_all_inputs(task, settings)
    RunFolder(task.recipe, settings, task.inputs).check_unchanged()

    # No step is taken, and these would change how the rest of the process computes.
    plain = replace(settings, exact=False, threads=None, tf32=False, compile=False, workers=0)
    again = TaskRun(model, task, replace(plain, shard=False, shard_within_nodes=False), _ALONE)
    check_same_rows(run, task, again.plan, replace(settings, accept_new_code=True))
    if not (state := checkpoints.newest(run / CHECKPOINTS, _ALONE, up_to)):
        raise InputError(f"{run} has no checkpoint of step {up_to} any more")
    # The optimizer's state is the larger part. Only a recipe's own, if schedule-free, needs it to evaluate.
    again.load_state_dict(state if task.optimizer else state | {"optimizer": {}})
    step, total = again.progress.step, again.progress.total
    with again.stepper.evaluating():
        exports.export(out, model, task, step)
    write_model_card(out, {"Training": [f"A checkpoint of an unfinished run, at step {step} of {total}."]})
    log.warning("%s is unfinished, so this is its newest checkpoint, of step %d of %d", run, step, total)
