"""`samestep verify`: starts four short trials of a recipe or a script, and compares them."""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import socket
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from common.checking.verdicts import MICRO_BATCHES, STEPS, TRIALS, WORKERS, Record, Trial, verdicts
from common.cli import launchers
from common.cli.launch import count_gpus, start
from common.cli.options import parse_flags, read_command
from common.cli.rank import Job
from common.runtime import launched
from common.runtime.errors import InputError, RunFailed
from common.settings import Machine, Settings, recipes

_MOST_ROWS, _RANKS = 32, 3
_SLOW_IMPORTS = ["torch", "torch._dynamo", "common.cli", "common.checking.scripts"]


@dataclass(frozen=True)
class _Subject:
    """What is verified. Each rank of a trial calls `function(trial, scratch, *arguments)`."""

    kind: str
    function: str
    arguments: Sequence[Any]
    ranks: int
    """How many processes to start for the trial on several."""
    on_gpus: bool


def verify(flags: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "samestep verify",
        usage="%(prog)s RECIPE [flags]\n"
        "       %(prog)s [--nproc N] [--device cpu] -- SCRIPT.py [its arguments]",
        description=f"Takes {STEPS} exact steps of a recipe, or of a script that uses Run or an adapter, in"
        " four ways, and says which promises are kept.",
        epilog="Training's flags choose a recipe's data and model. --nproc and --launcher are for the trial"
        " on several processes. The exit status is 1 if a promise is broken.",
        allow_abbrev=False,
    )
    if "--" in flags and not {"-h", "--help"} & set(own := flags[: flags.index("--")]):
        return _compare(_script(parse_flags(Machine, own, "samestep verify"), flags[len(own) + 1 :]))
    parser.add_argument("recipe", metavar="RECIPE", help="or a Python file with SETTINGS and a main")
    parser.add_argument("--skip-evaluation", action="store_true", help="for a set that takes long to score")
    parser.add_argument("--trial", nargs=3, help=argparse.SUPPRESS)  # How this command calls itself.
    given, training_flags = parser.parse_known_args(flags)
    module, settings = _read(given.recipe, training_flags)
    if given.trial:
        trial, gpus, scratch = given.trial
        settings, again = settings_of(trial, settings, int(gpus)), ["common.cli", "verify", *flags]
        arguments = (module, trial, not given.skip_evaluation, Path(scratch))
        job = Job("common.checking", "trials", "take", arguments, settings, again, saves_on_stop=False)
        return start(job)

    gpus = _usable_gpus(settings)
    (spread := settings_of("spread", settings, gpus)).check()
    # A launcher that is asked for starts its own processes.
    ranks = (spread.nproc or 1) if spread.chosen_launcher == "auto" and not spread.restarts else 1
    subject = _Subject("recipe", "common.cli.verify:_as_the_command", [flags, gpus], ranks, bool(gpus))
    # The user's own modules are imported by each rank, since they may ask for its number.
    return _compare(subject, [module] if module.startswith("recipes.") else [])


def _as_the_command(trial: Trial, scratch: Path, flags: list[str], gpus: int) -> None:
    sys.argv[1:] = ["verify", *flags, "--trial", trial, str(gpus), str(scratch)]
    pkgutil.resolve_name("common.cli:main")()


def _usable_gpus(machine: Machine) -> int:
    """All trials compute on one kind of device, so a machine with too few GPUs uses its CPU."""
    is_elsewhere = machine.nodes[1] > 1 or machine.hosts or machine.dry_run
    if launched.starter() or is_elsewhere or machine.nproc == 1:
        raise InputError(
            "samestep verify starts several processes itself, on this machine. So run it without a launcher,"
            " and without --nnodes, --hosts, --dry-run or --nproc 1."
        )
    gpus = count_gpus(machine)
    return gpus if gpus >= (machine.nproc or 2) or machine.device == "cuda" else 0


def _script(machine: Machine, words: list[str]) -> _Subject:
    if not (words and Path(words[0]).is_file()):
        given = " ".join(words[:1])
        raise InputError(f"after -- come a Python file and its arguments, and there is no file {given}")
    if machine != replace(Machine(), nproc=machine.nproc, device=machine.device):
        raise InputError("before --, samestep verify takes only --nproc and --device")
    gpus = _usable_gpus(machine)
    ranks = _ranks_to_try(machine, gpus)
    return _Subject("script", "common.checking.scripts:take", [words[0], words[1:]], ranks, bool(gpus))


def _ranks_to_try(machine: Machine, gpus: int) -> int:
    return machine.nproc or (min(gpus, _RANKS) if machine.device != "cpu" and gpus > 1 else _RANKS)


def _read(name: str, flags: list[str]) -> tuple[str, Settings]:
    """The module that trains, and its settings under these flags. A large step is made smaller."""
    if name.endswith(".py"):
        module = recipes.module_of_script(Path(name))
        defaults = getattr(importlib.import_module(module), "SETTINGS", None)
        if not isinstance(defaults, Settings):
            raise InputError(
                f"{name} needs SETTINGS and a main(settings, world), as examples/layer_rates.py has."
                f" If it uses Run or an adapter, give: samestep verify -- {name}"
            )
        settings = parse_flags(type(defaults), flags, "samestep verify", defaults)
    else:
        package = recipes.package_of(name)
        module, settings = f"{package}.train", read_command(package, flags)
    if any(flag.replace("_", "-").startswith(("--global-batch", "--max-tokens")) for flag in flags):
        return module, settings
    rows = min(settings.global_batch or _MOST_ROWS, _MOST_ROWS)
    return module, replace(settings, global_batch=rows, max_tokens=None)


def settings_of(trial: Trial, settings: Settings, gpus: int) -> Settings:
    """A recipe's settings in one trial, on a machine with so many usable GPUs."""
    fitting = -(-(settings.global_batch or 1) // (settings.device_batch or sys.maxsize))
    settings = replace(
        settings,
        exact=True,
        micro_batches=settings.micro_batches or max(MICRO_BATCHES, fitting),
        device="cpu" if settings.device == "auto" and not gpus else settings.device,
        plan_only=False,
        fork=None,
        fork_step=None,
        skip_steps=(),
    )
    if trial == "spread":
        return replace(settings, nproc=_ranks_to_try(settings, gpus), workers=WORKERS)
    # An evaluation that drops its last short batch then counts other rows.
    eval_batch = settings.eval_batch + (trial == "again")
    return replace(settings, launcher="python", nproc=1, workers=0, eval_batch=eval_batch)


def _compare(subject: _Subject, libraries: Sequence[str] = ()) -> int:
    """Takes the trials, prints the verdicts, and returns the exit status."""
    is_script = subject.kind == "script"
    records: dict[Trial, Record] = {}
    multiprocessing.set_forkserver_preload([*_SLOW_IMPORTS, *libraries])
    with tempfile.TemporaryDirectory(prefix="samestep-") as name, ExitStack() as stack:
        scratch = Path(name)

        def begin(trial: Trial) -> _Trial:
            return stack.enter_context(closing(_Trial(subject, trial, scratch)))

        # `again` must import everything anew, so on a CPU it runs beside the others. It does not run beside a
        # script's first trial, which may be downloading the data.
        again = None if subject.on_gpus or is_script else begin("again")
        records["first"] = begin("first").result()
        again = again or begin("again")
        if subject.on_gpus:
            again.result()
        records["spread"] = begin("spread").result()
        if not is_script or (scratch / "out-resumed").exists():
            records["resumed"] = begin("resumed").result()
        records["again"] = again.result()
        made = [Path(os.fsdecode(mark.read_bytes())) for mark in scratch.glob("made/*")]
    found = verdicts(records, is_script)
    print()
    for promise, outcome, reason in found:
        print(f"{promise:<19}{outcome}", *textwrap.wrap(reason, 100, break_on_hyphens=False), sep="\n    ")
    if made := sorted(path.relative_to(Path.cwd()) for path in made if path.exists()):
        print(f"\nThe script itself has written {len(made)} new files, such as {made[0]}.")
    return int(any(verdict.outcome == "broken" for verdict in found))


class _Trial:
    """The processes of one trial. On a CPU, they are forked from a server that has done the slow imports."""

    def __init__(self, subject: _Subject, trial: Trial, scratch: Path) -> None:
        print(f"training {TRIALS[trial]}", flush=True)
        self._subject, self._trial, self._scratch = subject, trial, scratch
        # With one seed of Python's hashes for all, code that follows the order of a set would pass.
        os.environ.update(launchers.inherited_variables(), PYTHONHASHSEED="2" if trial == "again" else "1")
        if not subject.on_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        is_fresh = trial == "again" or subject.on_gpus
        context: Any = multiprocessing.get_context("spawn" if is_fresh else "forkserver")
        variables = _variables(subject.ranks if trial == "spread" else 1, scratch)
        call = subject.function, [trial, scratch, *subject.arguments], scratch / f"{trial}.log"
        self._ranks = [context.Process(target=_as_rank, args=[*call, own]) for own in variables]
        for rank in self._ranks:
            rank.start()

    def result(self) -> Record:
        running, status = {rank.sentinel: rank for rank in self._ranks}, 0
        while running and not status:
            (rank := running.pop(wait(list(running))[0])).join()
            status = rank.exitcode
        files = sorted(self._scratch.glob(f"{self._trial}-*.json"))
        # A script's first trial has its record before it tries the cuts, which may fail.
        if status and not (files and (self._subject.kind, self._trial) == ("script", "first")):
            said = (self._scratch / f"{self._trial}.log").read_bytes().decode(errors="backslashreplace")
            said = textwrap.indent(said.strip(), "  ")
            if self._trial == "first" and status == InputError.status:
                raise InputError(f"the {self._subject.kind} can't be verified:\n{said}")
            raise RunFailed(f"the {self._subject.kind} fails {TRIALS[self._trial]}:\n{said}")
        return Record.of_all_ranks(files)

    def close(self) -> None:
        for rank in self._ranks:
            rank.kill()
            rank.join()


def _variables(size: int, scratch: Path) -> list[dict[str, str]]:
    """For each rank, what torchrun would give it. Starting torchrun itself would cost an import of torch."""
    shared = {"WANDB_MODE": "disabled"}
    if size == 1:
        return [shared]
    with socket.create_server(("127.0.0.1", 0)) as free:  # For a script that makes its own process group.
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "GROUP_RANK": "0"}
    shared |= {"TORCHELASTIC_RUN_ID": "verify", launched.STORE_VARIABLE: str(scratch)}
    shared |= launchers.interface_variables(None, None)
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def _as_rank(function: str, arguments: Sequence[Any], log: Path, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would in a new process.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    pkgutil.resolve_name(function)(*arguments)
