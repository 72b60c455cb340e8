"""Finds the command and the recipe."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from common.errors import Ending, InputError, RunFailed, suggest
from common.launched import FOLDER_VARIABLE

_USAGE = """\
samestep: the same training run on any number of GPUs

  samestep train RECIPE [flags]                     train, or resume the same command's run
  samestep prepare RECIPE [flags]                   fetch, build the caches and print the plan
  samestep pack RECIPE --data PATH --out DIR        write a data set as tar shards
  samestep eval RUN --data PATH [--out DIR]         score a run's model on labelled data
  samestep predict RUN --input PATH --output PATH   apply a run's model to new input
  samestep doctor [--nproc N]                       describe this machine, and try an all-reduce

RUN is a run folder, for its final model, or a saved model such as RUN/best.
Add --help to a command for its flags. Recipes: {recipes}

Exit status: 0 finished, 2 bad input or settings, 75 stopped with a checkpoint, 1 otherwise."""


def main() -> NoReturn:
    _exit_with(lambda: _run(sys.argv[1:]))


def train_as_script(package: str | None) -> NoReturn:
    """Lets a launcher start a recipe itself: `torchrun --nproc-per-node 8 -m recipes.bert.train`."""
    if not package:
        sys.exit("Run a recipe as a module: python -m recipes.NAME.train")
    _exit_with(lambda: _train(package, sys.argv[1:]))


def _exit_with(command: Callable[[], int]) -> NoReturn:
    try:
        # Over ssh, Horovod fails in silence to enter a folder with a space in its name.
        os.chdir(os.environ.pop(FOLDER_VARIABLE, "."))
        sys.exit(command())
    except Ending as ending:
        from common.cli.rank import report

        sys.exit(report(ending))


def _run(arguments: list[str]) -> int:
    commands = ("train", "prepare", "pack", "eval", "predict", "doctor")
    if arguments[:1] == ["doctor"]:
        return _doctor(arguments[1:])
    command, target, flags = *[*arguments, "", ""][:2], arguments[2:]
    if {command, target} & {"-h", "--help"} or not command:
        print(_USAGE.format(recipes=", ".join(_recipes())))
        return 0 if command else InputError.status
    if command not in commands:
        raise InputError(f"there is no command {command!r}. {suggest(command, commands)}")
    if not target or target.startswith("-"):
        wanted = f"a recipe ({', '.join(_recipes())})" if command in commands[:3] else "a run folder"
        raise InputError(f"samestep {command} takes {wanted} first")
    if command == "pack":
        return _pack(_package(target), flags)
    if command in commands[:2]:
        return _train(_package(target), flags if command == "train" else [*flags, "--plan-only"])
    return _apply(command, Path(target), flags)


def _train(package: str, flags: list[str]) -> int:
    # Imported late, like the others below, so that --help is instant.
    from common.cli.launch import Job, start
    from common.cli.options import training_settings

    settings = training_settings(package, flags)
    return start(Job(package, "train", "main", (), settings, [f"{package}.train", *flags]))


def _pack(package: str, flags: list[str]) -> int:
    from common import logs
    from common.cli.options import parse_plain_flags, recipe_of

    name = package.rpartition(".")[2]
    if not (kind := recipe_of(package).pack_settings):
        raise InputError(f"the {name} recipe reads no shards, so it has nothing to pack")
    settings = parse_plain_flags(kind, flags, f"samestep pack {name}")
    logs.start(package, is_main=True)
    try:
        importlib.import_module(f"{package}.pack").pack(settings)
    except OSError as error:
        raise RunFailed(f"can't pack into {settings.out}: {error}") from None
    return 0


def _apply(command: str, run: Path, flags: list[str]) -> int:
    from common.cli.launch import Job, start
    from common.cli.options import parse_flags, recipe_of
    from common.runs import MODEL_RECORD, RUN_RECORD, model_folder, read_record

    # A recipe's name in place of a run stands for the pretrained model that --model names.
    is_run = any((run / name).exists() for name in (RUN_RECORD, MODEL_RECORD))
    folder = model_folder(run) if is_run or str(run) not in _recipes() else None
    named = read_record(folder / MODEL_RECORD).get("recipe") if folder else run
    # Only an installed recipe: a folder must not be able to name any module for import.
    package = _package(str(named).removeprefix("recipes."))
    recipe = recipe_of(package)
    kind, function = (
        (recipe.eval_settings, "evaluate") if command == "eval" else (recipe.predict_settings, "predict")
    )
    settings = parse_flags(kind, flags, f"samestep {command} RUN")
    if bool(folder) == bool(getattr(settings, "model", None)):
        alternative = (
            f", or `{package.rpartition('.')[2]} --model NAME`" if hasattr(settings, "model") else ""
        )
        raise InputError(f"samestep {command} takes a run folder{alternative}")
    return start(
        Job(package, "predict", function, (folder,), settings, ["common.cli", command, str(run), *flags])
    )


def _doctor(flags: list[str]) -> int:
    from common import launched
    from common.cli.launch import Job, start
    from common.cli.options import parse_flags
    from common.settings import Machine

    machine = parse_flags(Machine, flags, "samestep doctor")
    if not launched.starter() and not machine.dry_run:
        from common.cli.doctor import describe

        print(describe(machine), flush=True)
        if not machine.nproc and machine.chosen_launcher == "auto" and machine.nodes[1] == 1:
            return 0
    return start(Job("common.cli", "doctor", "all_reduce", (), machine, ["common.cli", "doctor", *flags]))


def _recipes() -> list[str]:
    spec = importlib.util.find_spec("recipes")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return sorted(module.name for module in pkgutil.iter_modules(folders) if module.ispkg)


def _package(recipe: str) -> str:
    if recipe not in _recipes():
        raise InputError(f"there is no recipe {recipe!r}. {suggest(recipe, _recipes())}")
    return f"recipes.{recipe}"
