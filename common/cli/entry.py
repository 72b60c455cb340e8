"""The command's way in and out. It imports the commands only to run one, so that --help is quick."""

import os
import select
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from common.runtime import launched
from common.runtime.errors import Ending, InputError
from common.runtime.recipe_names import names

_HELP = ("-h", "--help")
_USAGE = """\
samestep: the same training run on any number of GPUs

  samestep train RECIPE [flags]                     train, or resume the same command's run
  samestep sweep RECIPE --vary NAME=A,B --out DIR   train a grid of runs side by side, and rank them
  samestep prepare RECIPE [flags]                   fetch, build the caches and print the plan
  samestep pack RECIPE --data PATH --out DIR        write a data set as tar shards
  samestep eval RUN --data PATH [--out DIR]         score a run's model on labelled data
  samestep predict RUN --input PATH --output PATH   apply a run's model to new input
  samestep export RUN --to FORMAT --out DIR         write a run's model for onnx, ctranslate2 or piper
  samestep rows RUN --step N                        show the rows of a step
  samestep replay RUN --step N                      take a step again, and show where its loss is from
  samestep verify RECIPE [flags]                    check that a recipe keeps the promises
  samestep verify -- SCRIPT.py [arguments]          likewise for a script that uses Run or an adapter
  samestep compare RUN RUN [RUN ...]                show what differs, and how the runs score
  samestep transcribe RECORDING --out DIR           cut a long reading into a speech corpus
  samestep proofread CORPUS                         name the recordings whose texts don't match
  samestep new NAME --from RECIPE                   copy a recipe into this folder, to change it
  samestep doctor [--nproc N]                       describe this machine, and try its devices

RUN is a run folder. eval, predict and export take its final model, or its newest checkpoint if it is
unfinished, or a saved model such as RUN/best. `eval RECIPE --model NAME` scores a pretrained model as it is.
Add --help to a command for its flags. Recipes: {recipes}

Exit status: 0 finished, 2 bad input or settings, 69 a fault that may pass, 75 stopped with a checkpoint,
1 otherwise."""


def main() -> NoReturn:
    _exit_with(lambda: _run(sys.argv[1:]))


def train_as_script(package: str | None) -> NoReturn:
    """Lets a launcher start a recipe itself: `torchrun --nproc-per-node 8 -m recipes.bert.train`."""
    if not package:
        sys.exit("Run a recipe as a module: python -m recipes.NAME.train")
    from common.cli.commands import train

    _exit_with(lambda: train(package, sys.argv[1:], is_script=True))


def _run(arguments: list[str]) -> int:
    command, target, *_ = *arguments, "", ""
    # These have no flags to list before they know the recipe.
    lacks_recipe = command in ("train", "prepare", "pack", "eval", "predict") and target in _HELP
    if not command or command in _HELP or lacks_recipe:
        print(_USAGE.format(recipes=", ".join(names())))
        return 0 if command else InputError.status
    from common.cli.commands import run

    return run(arguments, main)


def _exit_with(command: Callable[[], int]) -> NoReturn:
    try:
        # Over ssh, Horovod fails in silence to enter a folder with a space in its name.
        os.chdir(os.environ.pop(launched.FOLDER_VARIABLE, "."))
        try:
            sys.exit(command())
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        if not _output_is_closed():
            raise
        # As after `| head`. Python would try to write again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Ending as ending:
        from common.cli.rank import report

        sys.exit(report(ending))


def _output_is_closed() -> bool:
    watcher = select.poll()
    watcher.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(watcher.poll(0))
