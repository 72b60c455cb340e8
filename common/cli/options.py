"""Turns a command's flags into settings.

A preset comes first, then Accelerate's config, a forked run's settings, a TOML file, and last the flags. If
the same command has begun a run already, the defaults that the run recorded take the preset's place.
"""

import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from common.cli import accelerate_config
from common.cli.flags import HELP, help_text, read_flags
from common.files import revisions
from common.files.store_paths import StorePath, without_credentials
from common.runtime import launched
from common.runtime.errors import InputError, suggest
from common.runtime.runs import CONFIG, RUN_RECORD, as_json, read_record, recorded_fork
from common.settings import Machine, PackSettings, Settings
from common.settings.config_file import as_config, read_config
from common.settings.kinds import checked, first_defaults, flag, flag_names, is_by_hardware
from common.settings.machine import Hardware, fitted
from common.settings.recipes import code_digest, is_built_in, recipe_of, settings_class, short_name
from common.settings.stored import StoredRun, began_as, stored_runs

if TYPE_CHECKING:
    from common.speech import Listening

S = TypeVar("S", bound="Machine | PackSettings | Listening")


def training_settings(
    package: str,
    flags: list[str],
    hardware: Hardware | None = None,
    on_main: Callable[[Callable[[], Any]], Any] = lambda function: function(),
) -> Settings:
    """The settings that a training command means here. Hub models then load at their revisions.

    Only rank 0 has the run folders, so among several ranks give `world.on_main`.
    """
    today = read_command(package, flags)
    new_run = fitted(today, hardware) if hardware else today
    defaults, earlier_runs = on_main(lambda: _stored_defaults(package, flags, today, new_run))
    settings = replace(
        read_command(package, flags, defaults) if defaults else today, earlier_runs=earlier_runs
    )
    revisions.pin(settings.revisions)
    return fitted(settings, hardware) if hardware else settings


def _stored_defaults(
    package: str, flags: list[str], today: Settings, new_run: Settings
) -> tuple[dict[str, Any] | None, tuple[Path, ...]]:
    """The defaults of the run that this command has begun, if there is one, and `Settings.earlier_runs`.

    That run has the command's settings under its own defaults, and the same paths. Only the data can confirm
    it, which `RunFolder` does once the recipe has read that.
    """
    code, paths = code_digest(package), ("data", "init_from", "exclude_rows", *today.PATHS)
    chosen, earlier = None, []
    for run in stored_runs(package, type(today), today.out):
        defaults = _defaults_of(run, today)
        try:
            reading = read_command(package, flags, defaults)
        except InputError:
            continue  # The flags don't fit this run's defaults.
        if reading.preset != defaults.get("preset"):
            continue
        defaults = defaults | {"revisions": revisions.as_values(run.revisions)}
        changes_today = run.changed_settings(as_json(new_run.defining()))
        if today.out:  # That folder is the run's in any case. The closer reading gives the truer refusal.
            is_closer = len(run.changed_settings(as_json(reading.defining()))) <= len(changes_today)
            return defaults if is_closer else None, ()
        lacks_its_revisions = "revisions" in run.stated and not today.revisions
        if run.code not in (None, code) or lacks_its_revisions or not run.has_settings(reading):
            continue
        if is_chosen := chosen is None and run.has_paths(as_config(reading), paths):
            chosen = defaults
        # A newer reader may find other rows in the same files, which must not pass for new data.
        if changes_today or (is_chosen and run.is_older and not run.is_finished):
            earlier.append(run.folder)
    return chosen, tuple(earlier)


def _defaults_of(run: StoredRun, today: Settings) -> dict[str, Any]:
    if is_built_in(run.recipe):
        return run.defaults
    # An edit of one's own preset is meant. But a release may have changed an inherited field's default.
    own = {"precision": run.defaults.get("precision", "fp32"), **(today.run_defaults or {})}
    for name, was in first_defaults(today).items():
        default = today.__dataclass_fields__[name].default
        if was != default and own.get(name) == default:
            own[name] = run.defaults.get(name, was)
    return own | run.answered


def read_command(package: str, flags: list[str], defaults: Mapping[str, Any] | None = None) -> Settings:
    """What the flags say on top of today's preset, or of the `defaults` that a run has recorded."""
    recipe, kind = recipe_of(package), settings_class(package)
    given = read_flags(kind, flags)
    layers = _files(package, kind, given)

    stated = _stated(layers, given)
    preset = stated.get("preset") or (recipe.standard if stated.get("data") else "laptop")
    is_pretrained = stated.get("model") or stated.get("init_from")
    # A stored run keeps its preset, even if the command would choose fine-tuning today.
    if is_pretrained and not stated.get("preset") and (defaults or {}).get("preset") != preset:
        preset = recipe.fine_tuning or preset
    if preset not in recipe.presets:
        raise InputError(f"there is no preset {preset!r}. {suggest(preset, recipe.presets)}")
    settings = replace(recipe.presets[preset](), preset=preset)
    if defaults:
        recorded = {name: value for name, value in defaults.items() if name in vars(settings)}
        by_hardware = {name: value for name, value in vars(settings).items() if is_by_hardware(value)}
        # A setting that is newer than the run gets the value that keeps the run as it was.
        values = first_defaults(settings) | by_hardware | recorded
        settings = replace(type(settings)(**values), preset=preset)
    settings = _with_checked_values(settings)
    beneath = {name: value for name, value in settings.lasting().items() if not is_by_hardware(value)}
    for source, layer in {"Accelerate's config": _accelerates_defaults(kind, stated), **layers}.items():
        settings = _overlaid(settings, layer, source)
    _exit_if_help(kind, flags, f"samestep train {short_name(package)}", settings)
    settings = _overlaid(settings, given, "the flags")
    settings.check()
    check_reads_stores(package, settings)
    return replace(settings, run_defaults=beneath)


def _stated(layers: Mapping[str, Mapping[str, Any]], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for layer in (*layers.values(), given) for name, value in layer.items()}


def refusal_on_cpu(package: str, flags: list[str], settings: Settings) -> str | None:
    """Refuses a new run without a GPU whose length, which is for GPUs, nobody has chosen.

    If the command may mean a stored run, which only the data can tell, the refusal is returned instead.
    """
    recipe, given = recipe_of(package), read_flags(type(settings), flags)
    stated = _stated(_files(package, type(settings), given), given)
    choices = ("preset", "epochs", "max_steps", "stop_at", "time_limit", "plan_only", "resume_only")
    if not recipe.on_cpu or settings.preset != recipe.standard or any(map(stated.get, choices)):
        return None
    command = shlex.join(["samestep", "train", short_name(package), *without_credentials(flags)])
    length = f"{settings.max_steps:,} steps" if settings.max_steps else f"{settings.epochs} epochs"
    refusal = (
        f"this job has no GPU, and the default preset, {recipe.standard}, is for GPUs: on a CPU its {length}"
        f" can take months. This is made for a CPU:\n  {command} --preset {recipe.on_cpu}\n"
        f"This goes on regardless, as --epochs, --max-steps or --time-limit would:\n"
        f"  {command} --preset {recipe.standard}"
    )
    stored = stored_runs(package, type(settings), settings.out)
    if settings.earlier_runs or any(settings.out or run.has_settings(settings) for run in stored):
        return refusal
    raise InputError(refusal)


def check_reads_stores(package: str, settings: Machine) -> None:
    """A recipe of one's own may pass any `--data` to `TarShards`, so only the built-in ones are refused."""
    data = getattr(settings, "data", None)
    if isinstance(data, StorePath) and is_built_in(package) and not recipe_of(package).pack_settings:
        name = short_name(package)
        raise InputError(f"the {name} recipe reads no shards, and so no store. Copy {data} to a disk.")


def _files(package: str, kind: type[Settings], given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of a forked run and then of --config, by their files' names."""
    layers = {str(file): read_config(file, kind)} if (file := given.get("config")) else {}
    own = next(iter(layers.values()), {})
    if parent := given.get("fork"):
        if (stated := own.pop("fork", None)) and not _is_same_parent(stated, parent, given["config"]):
            own.pop("fork_step", None)
    # A fork's own config.toml says everything, and so outlasts its parent.
    elif not (parent := own.get("fork")) or not parent.exists():
        return layers
    if (theirs := read_record(parent / RUN_RECORD)["recipe"]) != package:
        raise InputError(f"--fork: {parent} is a run of {theirs}")
    inherited = read_config(parent / CONFIG, kind)
    inherited = {name: value for name, value in inherited.items() if name not in ("fork", "fork_step")}
    return {str(parent / CONFIG): inherited} | layers


def _is_same_parent(stated: Path, given: Path, config: Path) -> bool:
    """Whether --fork only gives the new place of the parent that a fork's `config` names."""
    if not (stated / RUN_RECORD).exists():
        return given.resolve() != config.resolve().parent
    first, second = ((began_as(run), recorded_fork(run)) for run in (stated, given))
    return first == second


def parse_flags(kind: type[S], flags: list[str], command: str, default: S | None = None) -> S:
    """The checked settings of a command without presets."""
    _exit_if_help(kind, flags, command, default)
    given = read_flags(kind, flags)
    given = (vars(default) if default else _accelerates_defaults(kind, given)) | given
    for each in fields(kind):
        if each.name not in given and each.default is each.default_factory is MISSING:
            raise InputError(f"{command} needs {flag(each.name)}")
    settings = _with_checked_values(kind(**given))
    settings.check()
    return settings


def _exit_if_help(kind: type, flags: list[str], command: str, default: object) -> None:
    if HELP & set(flags):
        if launched.rank() == 0:
            print(help_text(kind, command, default))
        sys.exit(0)


def _with_checked_values(settings: S) -> S:
    values = {name: checked(type(settings), name, each, flag(name)) for name, each in vars(settings).items()}
    return replace(settings, **values)


def _accelerates_defaults(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    stated = accelerate_config.defaults(given.get("launcher"), given.get("accelerate_config"))
    names = [name for name in stated if name in flag_names(kind)]
    return {name: checked(kind, name, stated[name], f"Accelerate's config: {flag(name)}") for name in names}


def _overlaid(settings: Settings, layer: Mapping[str, Any], source: str) -> Settings:
    """A layer that gives one of a pair of alternatives unsets the other."""
    changes = dict(layer)
    for pair in settings.ALTERNATIVES:
        given = [name for name in pair if layer.get(name) is not None]
        if len(given) > 1:
            raise InputError(f"{source}: give {flag(pair[0])} or {flag(pair[1])}, not both")
        if given:
            changes = dict.fromkeys(pair) | changes
    return replace(settings, **changes)
