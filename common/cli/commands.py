"""Finds the command and the recipe."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from common.errors import Ending, InputError, suggest

_USAGE = """\
samestep: the same training run on any number of GPUs

  samestep train RECIPE [flags]                     train, or resume the same command's run
  samestep eval RUN --data PATH [--out DIR]         score a run's model on labelled data
  samestep predict RUN --input PATH --output PATH   apply a run's model to new input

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
        sys.exit(command())
    except Ending as ending:
        from common.cli.rank import report

        sys.exit(report(ending))


def _run(arguments: list[str]) -> int:
    commands = ("train", "eval", "predict")
    command, target, flags = *[*arguments, "", ""][:2], arguments[2:]
    if {command, target} & {"-h", "--help"} or not command:
        print(_USAGE.format(recipes=", ".join(_recipes())))
        return 0 if command else InputError.status
    if command not in commands:
        raise InputError(f"there is no command {command!r}. {suggest(command, commands)}")
    if not target or target.startswith("-"):
        wanted = f"a recipe ({', '.join(_recipes())})" if command == "train" else "a run folder"
        raise InputError(f"samestep {command} takes {wanted} first")
    if command == "train":
        return _train(_package(target), flags)
    return _apply(command, Path(target), flags)


def _train(package: str, flags: list[str]) -> int:
    # Imported late, like the others below, so that --help is instant.
    from common.cli.launch import Job, start
    from common.cli.options import training_settings

    settings = training_settings(package, flags)
    return start(Job(package, "train", "main", (), settings, [f"{package}.train", *flags]))


def _apply(command: str, run: Path, flags: list[str]) -> int:
    from common.cli.launch import Job, start
    from common.cli.options import parse_flags, recipe_of
    from common.runs import MODEL_RECORD, model_folder, read_record

    folder = model_folder(run)
    # Only an installed recipe: a folder must not be able to name any module for import.
    package = _package(str(read_record(folder / MODEL_RECORD).get("recipe")).removeprefix("recipes."))
    recipe = recipe_of(package)
    kind, function = (
        (recipe.eval_settings, "evaluate") if command == "eval" else (recipe.predict_settings, "predict")
    )
    settings = parse_flags(kind, flags, f"samestep {command} RUN")
    return start(
        Job(package, "predict", function, (folder,), settings, ["common.cli", command, str(run), *flags])
    )


def _recipes() -> list[str]:
    spec = importlib.util.find_spec("recipes")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return sorted(module.name for module in pkgutil.iter_modules(folders) if module.ispkg)


def _package(recipe: str) -> str:
    if recipe not in _recipes():
        raise InputError(f"there is no recipe {recipe!r}. {suggest(recipe, _recipes())}")
    return f"recipes.{recipe}"
