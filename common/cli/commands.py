"""The commands: each reads its arguments, and starts a job or calls one function."""

import importlib.util
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from common import serving
from common.checking.compare import compare, compare_many
from common.cli.launch import start
from common.cli.options import check_reads_stores, parse_flags, read_command
from common.cli.rank import Job
from common.cli.speech import proofread, transcribe
from common.cli.verify import verify
from common.runtime import launched, logs, process
from common.runtime.errors import InputError, RunFailed, suggest
from common.runtime.runs import CONFIG, MODEL_RECORD, RUN_RECORD, read_record
from common.settings import Machine, Pretrained, recipes
from common.settings.recipes import recipe_of, short_name
from common.settings.unused import refuse_given


def run(arguments: list[str], main: Callable[[], NoReturn]) -> int:
    """`main` is the whole command, which a sweep calls in each of its processes."""
    with_parser = {"export": _export, "rows": _rows, "replay": _replay, "compare": _compare, "new": _new}
    command, target, *_ = *arguments, "", ""
    if function := with_parser.get(command):
        return function(ArgumentParser(f"samestep {command}", description=function.__doc__), arguments[1:])
    if command == "sweep":
        return _sweep(ArgumentParser("samestep sweep", description=_sweep.__doc__), arguments[1:], main)
    plain = {"verify": verify, "doctor": _doctor, "transcribe": transcribe, "proofread": proofread}
    if command in plain:
        return plain[command](arguments[1:])
    known = ["train", "prepare", "pack", "eval", "predict", *with_parser, "sweep", *plain]
    if command not in known:
        raise InputError(f"there is no command {command!r}. {suggest(command, known)}")
    takes_run, flags = command in ("eval", "predict"), arguments[2:]
    if not target or target.startswith("-"):
        wanted = "a run folder" if takes_run else f"a recipe ({', '.join(recipes.names())})"
        raise InputError(f"samestep {command} takes {wanted} first")
    if takes_run:
        return _apply(command, target, flags)
    if command == "pack":
        return _pack(recipes.package_of(target), flags)
    return train(recipes.package_of(target), [*flags, "--plan-only"] if command == "prepare" else flags)


def train(package: str, flags: list[str], is_script: bool = False) -> int:
    settings = read_command(package, flags)
    # The train.py of one's own recipe need not run as a script.
    runs_as_script = is_script or recipes.is_built_in(package)
    again = [f"{package}.train"] if runs_as_script else ["common.cli", "train", package]
    return start(Job(package, "train", "main", (), settings, [*again, *flags], flags))


def _pack(package: str, flags: list[str]) -> int:
    if not (kind := recipe_of(package).pack_settings):
        raise InputError(f"the {short_name(package)} recipe reads no shards, so it has nothing to pack")
    settings = parse_flags(kind, flags, f"samestep pack {short_name(package)}")
    logs.start(package, is_main=True)
    if not (pack := recipes.find_function(package, "pack", "pack", "data")):
        raise InputError(f"the recipe {package} has no `pack` in its data.py or pack.py")
    try:
        pack(settings)
    except OSError as error:
        raise RunFailed(f"can't pack into {settings.out}: {error}") from None
    return 0


def _apply(command: str, target: str, flags: list[str]) -> int:
    """`eval` or `predict`. A recipe's name in place of a run stands for the model that --model names."""
    run, folder = Path(target), None
    if str(run) not in recipes.names() or any((run / name).exists() for name in (RUN_RECORD, MODEL_RECORD)):
        folder, package = recipes.saved_model_of(run)
    else:
        package = recipes.package_of(target)
    if not importlib.util.find_spec(f"{package}.predict"):
        raise InputError(f"the recipe {package} has no predict.py, which samestep {command} calls")
    recipe = recipe_of(package)
    kind = recipe.eval_settings if command == "eval" else recipe.predict_settings
    settings = parse_flags(kind, flags, f"samestep {command} RUN")
    check_reads_stores(package, settings)
    if folder and not settings.accept_new_code:
        recipes.require_same_code(package, folder)
    if bool(folder) == bool(getattr(settings, "model", None)):
        alternative = f", or `{short_name(package)} --model NAME`" if hasattr(settings, "model") else ""
        raise InputError(f"samestep {command} takes a run folder{alternative}")
    if folder and isinstance(settings, Pretrained):
        refuse_given(settings, ["revisions", *settings.FOR_MODEL], "it is for --model, and a run has its own")
    function = "evaluate" if command == "eval" else "predict"
    again = ["common.cli", command, target, *flags]
    return start(Job(package, "predict", function, (folder,), settings, again))


def _about_a_step(parser: ArgumentParser, flags: list[str]) -> tuple[Any, str, list[str]]:
    """The parser's own arguments, the run's recipe, and flags that give the run's settings."""
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--step", type=int, required=True, help="from 1, as in metrics.jsonl")
    parser.epilog = "Training's flags, such as --data and --model, say where things have moved to."
    given, others = parser.parse_known_args(flags)
    if given.step < 1:
        raise InputError("--step counts from 1")
    package = recipes.package_of_run(read_record(given.run / RUN_RECORD).get("recipe"), given.run)
    return given, package, [f"--config={given.run / CONFIG}", f"--out={given.run}", *others]


def _rows(parser: ArgumentParser, flags: list[str]) -> int:
    """Prints each row of a step on a line."""
    given, package, training_flags = _about_a_step(parser, flags)
    logs.use_stderr()  # The rows may go into a pipe.
    return train(package, [f"--rows-of={given.step}", "--plan-only", *training_flags])


def _replay(parser: ArgumentParser, flags: list[str]) -> int:
    """Takes a step of a run again, and shows where its loss is from."""
    parser.add_argument("--top", type=int, default=10, help="how many layers and rows to list (default: 10)")
    given, package, training_flags = _about_a_step(parser, flags)
    if given.top < 1:
        raise InputError("--top is 1 or more")
    settings, again = read_command(package, training_flags), ["common.cli", "replay", *flags]
    arguments = (f"{package}.train", given.step, given.top)
    return start(Job("common.checking", "replay", "replay", arguments, settings, again, saves_on_stop=False))


def _export(parser: ArgumentParser, flags: list[str]) -> int:
    """Writes a folder that serves a run's model, and checks it against the run."""
    formats = "ctranslate2 for a translator, piper for a voice, else onnx"
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--to", choices=serving.FORMATS, required=True, help=formats)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--accept-new-code", action="store_true", help="if your own recipe has changed")
    voice = parser.add_argument_group("for a voice, as in predict", argument_default=SUPPRESS)
    voice.add_argument("--vocoder", metavar="FILE")
    voice.add_argument("--vocoder-log", choices=["e", "10"])
    voice.add_argument("--no-check-vocoder", dest="check_vocoder", action="store_false")
    logs.start("recipes", is_main=True)
    serving.export(**vars(parser.parse_args(flags)))
    return 0


def _compare(parser: ArgumentParser, flags: list[str]) -> int:
    """Of two runs, says how they differ and where they part. Of more, or with a flag, gives a table of the
    settings that differ and the scores."""
    logs.start("common", is_main=True)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with the runs' curves")
    parser.add_argument("--metric", help="the score to show (default: the one that chose best/)")
    given = parser.parse_args(flags)
    is_pair = len(given.runs) == 2 and not (given.html or given.metric)
    print(*(compare(*given.runs) if is_pair else compare_many(**vars(given))), sep="\n")
    return 0


def _sweep(parser: ArgumentParser, flags: list[str], main: Callable[[], NoReturn]) -> int:
    """Trains a run for each combination of some settings' values, one on each GPU or core, and ranks them."""
    from common.cli.sweep import sweep  # Its reports import NumPy.

    return sweep(parser, flags, main)


def _new(parser: ArgumentParser, flags: list[str]) -> int:
    """Copies a recipe into the folder NAME."""
    known = ", ".join(recipes.names())
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--from", dest="source", required=True, metavar="RECIPE", help=known)
    given = parser.parse_args(flags)
    recipes.copy(given.source, given.name)
    return 0


def _doctor(flags: list[str]) -> int:
    machine = parse_flags(Machine, flags, "samestep doctor")
    if not launched.starter() and not machine.dry_run:
        process.load_torch()
        from common.checking.doctor import describe
        from common.world import choose_device

        print(describe(machine), flush=True)
        if not machine.nproc and machine.chosen_launcher == "auto" and machine.nodes[1] == 1:
            choose_device(machine.device)
            return 0
    again = ["common.cli", "doctor", *flags]
    return start(Job("common.checking", "doctor", "try_together", (), machine, again))
