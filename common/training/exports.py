"""A run's saved models: best/ as validation chooses it, and at the end final/, their scores and cards."""

import logging
import math
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common.core.checkpoints import copy_to_cpu, require_finite
from common.core.state import from_main, load_weights
from common.files.cards import is_model_card, write_model_card
from common.reports.page import Listing, as_text
from common.reports.run_report import Summaries, scores_table
from common.runtime import stopping
from common.runtime.atomic import new_folder
from common.runtime.errors import InputError
from common.runtime.runs import MODEL_RECORD, read_record, write_record
from common.settings import Settings
from common.training.base_weights import BaseWeights
from common.training.dashboards import bare_command, bare_name
from common.training.evaluation import report_scores
from common.training.fine_tuning import (
    ADAPTER_WEIGHTS,
    lora_merged,
    save_adapter,
    with_idle_adapters,
    with_saved_adapter,
)
from common.training.origins import write_names
from common.training.step import Stepper
from common.training.task import Scores, Task, Validation, choose_metric
from common.training.tracking import Tracker

log = logging.getLogger(__name__)

_ADAPTER = "adapter"


def save_weights(model: nn.Module, folder: Path) -> None:
    """Writes model.safetensors, for a recipe whose model has no way of its own."""
    weights, places = {}, set()
    for name, tensor in model.state_dict().items():
        # Safetensors refuses tied weights and other strides. All else is saved from where it lies.
        is_tied = tensor.untyped_storage().data_ptr() in places
        places.add(tensor.untyped_storage().data_ptr())
        weights[name] = tensor.to("cpu", copy=is_tied).contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def read_weights(folder: Path, name: str = "model.safetensors") -> dict[str, Tensor]:
    try:
        return load_file(folder / name)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder / name} is missing or damaged: {error}") from None


def export(
    folder: Path, model: nn.Module, task: Task, step: int, scores: Mapping[str, float] | None = None
) -> None:
    """Saves the model as `folder`, whole or not at all. LoRA's adapter is merged in, and saved alone too."""
    require_finite(model.state_dict(), step)
    with new_folder(folder) as partial:
        if BaseWeights.of(model).names:
            save_adapter(model, task.exported_part, partial / _ADAPTER)
        with lora_merged(model):
            task.export(partial)
        if unread := {kind: rows for kind, rows in task.named_rows.items() if not rows.read}:
            write_names(partial, unread)
        write_record(partial / MODEL_RECORD, {"recipe": task.recipe, "step": step, "eval": scores})
        # A recipe saves under the same names each time, so whatever else lies in best/ is the user's.
        for entry in folder.glob("*"):
            if os.path.lexists(target := partial / entry.name) or is_model_card(entry):
                continue
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, target, symlinks=True)
            else:
                shutil.copy2(entry, target, follow_symlinks=False)


def merit(scores: Mapping[str, float | None], validation: Validation) -> float:
    """The deciding metric, signed so that higher is better. An undefined one is the worst."""
    value = scores[choose_metric(validation.metric, validation.metric, scores)]
    if value is None or math.isnan(value):
        return -math.inf
    return -value if validation.lower_is_better else value


def best_so_far(run: Path) -> dict[str, Any] | None:
    """The step and scores of best/. After a kill, that can be from a later step than the checkpoint."""
    if not (run / "best").exists():
        return None
    record = read_record(run / "best" / MODEL_RECORD)
    return {"step": record["step"], **record["eval"]}


def export_if_best(run: Path, model: nn.Module, task: Task, step: int, scores: Mapping[str, float]) -> None:
    assert task.validation
    best = best_so_far(run)
    if best is None or merit(scores, task.validation) > merit(best, task.validation):
        export(run / "best", model, task, step, scores)


def finish(
    folder: Path, stepper: Stepper, task: Task, step: int, validated: Mapping[str, Scores], tracker: Tracker
) -> None:
    """Ends a run: saves final/, scores it and best/, and says which is which. Call it on all ranks.

    `validated` has the scores of this step's validation, which need not be computed again.
    """
    settings, world, validation = stepper.settings, stepper.world, task.validation
    with stepper.whole_on_main():
        world.on_main(lambda: export(folder / "final", stepper.model, task, step))
    scores = {name: validated.get(name) or evaluate() for name, evaluate in task.evaluations.items()}
    best = world.on_main(lambda: best_so_far(folder))
    shared = {name: count for name, count in task.shared_rows.items() if count and name in scores}
    results: dict[str, Any] = {"step": step, "train_rows": len(task.dataset), "best": best}
    results |= {"shared_rows": shared} if shared else {}

    # By saved model: its step, and each set's scores.
    of_final, of_best = {name: scored.summary() for name, scored in scores.items()}, {}
    models = {"final": (step, of_final)}
    if validation:
        tests = [name for name in scores if name not in (validation.name, *validation.others)]
        if best and best["step"] != step:
            of_best = _by_set(best, validation) | _test(folder / "best", tests, stepper, task)
        if best:
            models["best"] = best["step"], of_best or of_final
        on_tests = {name: of for name, of in (of_best or of_final).items() if best and name in tests}
        results |= {"metric": validation.metric, "best_on_tests": on_tests}
    outcome = list(_outcome(models, validation))
    caveats = [
        f"{name}: {count} of {of_final[name]['count']} rows were also trained on, which flatters its scores."
        for name, count in shared.items()
    ]
    more_scores = {f"{name}, best/": of for name, of in of_best.items()}
    tracker.report(step, scores, task.show, [*outcome, *caveats], more_scores)

    def write() -> None:
        command = bare_command(tracker.command or "", settings)
        for which, (its_step, summaries) in models.items():
            facts = [*_facts(task, settings), ("step", f"{its_step} of {step}")]
            sections = {
                "Training": as_text(Listing("", ["", ""], facts))[1:],
                "Scores": [*as_text(scores_table(summaries)), *caveats] if summaries else [],
                "The command that repeats the run, with bare names for its paths": command.splitlines(),
            }
            write_model_card(folder / which, sections)
        report_scores(scores, folder, results)  # It comes last, since it marks the run as finished.

    world.on_main(write)
    log.info("finished after step %d; the model is in %s", step, folder / "final")
    for sentence in outcome if best else ():
        log.info("%s", sentence)
    if of_best:
        named = shlex.quote(str(folder / "best"))
        log.info("eval, predict, export and --init-from take final/, unless you name %s as the run", named)


def _test(saved: Path, sets: list[str], stepper: Stepper, task: Task) -> dict[str, dict[str, float]]:
    """Scores a saved model's weights in the run's own model, which then gets its weights back."""
    if not ((reload := task.reload) and sets):
        return {}
    log.info("scoring best/ on %s", ", ".join(sets))
    model, adapter = stepper.model, saved / _ADAPTER
    # The merged weights give `eval`'s scores, unless the model's bf16 would round them more than fp16 does.
    would_round = stepper.settings.precision == "fp16" and bool(stepper.base.in_half)
    takes_adapter = would_round and stepper.world.on_main(adapter.exists)
    try:
        weights = from_main(
            stepper.world,
            lambda: read_weights(adapter, ADAPTER_WEIGHTS) if takes_adapter else reload(saved).state_dict(),
        )
    except InputError as error:  # That is no reason to leave the run unfinished.
        log.warning("best/ is not scored: %s", error)
        return {}
    with stepper.changing_weights():
        if takes_adapter:
            weights = with_saved_adapter(model, task.exported_part, weights)
        else:
            weights = with_idle_adapters(model, weights)
        own = copy_to_cpu({name: each for name, each in model.state_dict().items() if name in weights})
        load_weights(model, model.state_dict(keep_vars=True) | weights if takes_adapter else weights)
    # Restoring takes all ranks. Only a stop reaches them all, so after any other error it would hang.
    summaries = None
    with suppress(stopping.Interrupted):
        summaries = {name: task.evaluations[name]().summary() for name in sets}
    with stepper.changing_weights():
        load_weights(model, model.state_dict(keep_vars=True) | own)
    if summaries is None:
        raise stopping.Interrupted
    return summaries


def _by_set(best: Mapping[str, Any], validation: Validation) -> dict[str, dict[str, Any]]:
    """The validation that chose best/, which with several sets has each one's scores as SET/METRIC."""
    scores = {key: value for key, value in best.items() if key != "step"}
    if not validation.others:
        return {validation.name: scores}
    return {
        name: {key.removeprefix(f"{name}/"): n for key, n in scores.items() if key.startswith(f"{name}/")}
        for name in (validation.name, *validation.others)
    }


def _outcome(models: Mapping[str, tuple[int, Summaries]], validation: Validation | None) -> Iterator[str]:
    """A sentence on each saved model, with its main score on each set."""
    subjects = {"final": "final/ is the last model", "best": "best/ is the one that validated best"}
    if "best" in models and models["best"][0] == models["final"][0]:
        subjects = {"final": "final/ and best/ are the same model"}
    usual = [validation.metric] if validation else []
    for which in filter(models.__contains__, subjects):
        (step, summaries), parts = models[which], []
        for name, summary in summaries.items():
            if metric := next((m for m in (*usual, *summary) if m != "count" and m in summary), None):
                value = summary[metric]
                parts.append(f"{name} {metric} {'undefined' if value is None else format(value, '.4g')}")
        yield f"{subjects[which]}, that of step {step}{': ' * bool(parts)}{', '.join(parts)}."


def _facts(task: Task, settings: Settings) -> list[tuple[str, str]]:
    model = settings.init_from or getattr(settings, "model", None)
    facts = {
        "recipe": task.recipe.rpartition(".")[2],
        "model": model,
        "data": settings.data,
        "training rows": len(task.dataset),
        **{f"digest of {name}": digest for name, digest in task.inputs.items() if digest != model},
    }
    return [(name, bare_name(value, settings)) for name, value in facts.items() if value is not None]
