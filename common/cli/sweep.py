"""`samestep sweep`: trains a grid of runs side by side, each as `samestep train` would, and compares them."""

import csv
import importlib
import multiprocessing
import os
import re
import shlex
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import product
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn, get_type_hints

from common.cli.flags import read_flags
from common.cli.launch import count_gpus
from common.cli.options import read_command
from common.data.environment import allowed_cores
from common.files import Splitting
from common.files.digest import digest_value
from common.files.outputs import check_file, check_new_folder, keep_receipt
from common.files.store_paths import without_credentials
from common.reports.mislabelled import rank_mislabelled
from common.reports.sweep import Run, Sweep
from common.runtime import launched, process, stopping
from common.runtime.atomic import writing
from common.runtime.errors import InputError, RunFailed, Stopped
from common.runtime.runs import write_record
from common.settings import Settings, flag, recipes
from common.settings.kinds import seconds
from common.settings.machine import Launch

_RECORD, _PAGE, _RANKING, _LOGS = "sweep.json", "sweep.html", "mislabelled.tsv", "logs"
_THE_SAME_FOR_ALL = {*(each.name for each in fields(Launch)), "out", "device", "time_limit", "plan_only"}
_LONGEST_VALUE = 40
_UNRANKED = "warning: without a validation set, the runs can't be ranked. --folds or --holdout makes one."

Command = Callable[[], NoReturn]
"""Runs the `samestep` command that sys.argv holds, and exits."""


@dataclass
class _Job:
    folder: Path
    arguments: list[str]
    """Of `samestep`."""
    settings: Settings
    status: int = Stopped.status

    @property
    def log(self) -> Path:
        return self.folder.parent / _LOGS / f"{self.folder.name}.log"


@dataclass(frozen=True)
class _Slot:
    """The part of the machine that one run at a time has."""

    gpus: list[str]
    cores: list[int]


def sweep(parser: ArgumentParser, flags: list[str], command: Command) -> int:
    parser.allow_abbrev, parser.epilog = False, "All other flags are those of `samestep train RECIPE`."
    parser.usage = "samestep sweep RECIPE [flags] [--vary NAME=A,B ...] [--folds K] --out DIR"
    parser.add_argument("--vary", action="append", default=[], metavar="NAME=A,B", help="values to try")
    parser.add_argument("--folds", type=int, metavar="K", help="cross-validate: train K runs for each choice")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets a folder for each run")
    given, others = parser.parse_known_args(flags)
    if not others or others[0].startswith("-"):
        raise InputError(f"samestep sweep takes a recipe ({', '.join(recipes.names())}) first")
    package, out = recipes.package_of(others[0]), given.out.expanduser()
    jobs = list(_grid(package, without_credentials(others[1:]), given.vary, given.folds, out))
    machine = jobs[0].settings
    if launched.starter() or machine.nodes[1] > 1 or machine.hosts:
        raise InputError("a sweep starts its own processes, on one machine, so run it without a launcher")
    if machine.plan_only:
        raise InputError("--plan-only is for one run. Use `samestep prepare`, or --dry-run to list the runs.")
    if machine.dry_run:
        for job in jobs:
            print(shlex.join(["samestep", *(word for word in job.arguments if word != "--dry-run")]))
        return 0
    if not (out / _RECORD).exists():
        check_new_folder(out)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        write_record(out / _RECORD, {"recipe": package})
        (out / _LOGS).mkdir(exist_ok=True)

    stopping.listen()
    if machine.time_limit:
        stopping.request(after=seconds(machine.time_limit))
    # Finished runs check their settings and data first, so that no new run trains beside unlike ones.
    earlier = [job for job in jobs if (job.folder / "results.json").exists()]
    _train_all(earlier, "finished earlier", package, command)
    if any(job.status == InputError.status for job in earlier):
        raise InputError(f"{out} has runs with other settings or data. Give this sweep a new --out.")
    _train_all([job for job in jobs if job not in earlier], "to train", package, command)
    if stopped := sum(job.status == Stopped.status for job in jobs):
        raise Stopped(
            f"stopped with {stopped} of {len(jobs)} runs to finish. The same command resumes {out}."
        )
    if finished := [job.folder for job in jobs if not job.status]:
        _conclude(finished, out)
    if failed := [job.status for job in jobs if job.status]:
        _say(f"{len(failed)} of {len(jobs)} runs failed. The same command tries those again.")
        return failed[0] if len(set(failed)) == 1 and failed[0] > 0 else RunFailed.status
    return 0


def _grid(package: str, flags: list[str], varied: list[str], folds: int | None, out: Path) -> Iterator[_Job]:
    """Reads every run's settings, so that a bad value is refused before any run starts."""
    kind = recipes.settings_class(package)
    fixed, axes = read_flags(kind, flags), dict[str, dict[str, list[str]]]()
    for text in varied:
        name, _, listed = text.partition("=")
        values = next(csv.reader([listed.replace("\n", " ")]))
        name = name.lstrip("-").replace("-", "_")
        if not re.fullmatch(r"\w+", name) or not (values and all(values)):
            raise InputError(f"--vary takes a setting and its values, such as lr=1e-5,3e-5, and not {text!r}")
        if name in axes or name in fixed:
            raise InputError(f"{flag(name)} is given twice. Put all its values into one --vary.")
        if name in _THE_SAME_FOR_ALL:
            raise InputError(f"{flag(name)} is the same for all runs of a sweep, so it can't be varied")
        axes[name], read = {}, []
        for value in values:
            words = _as_flag(kind, name, value)
            if (meant := read_flags(kind, words)) in read:
                raise InputError(f"--vary {name} has the value {value} twice")
            read.append(meant)
            axes[name][f"{name}={_in_a_name(value)}"] = words
    if folds is not None:
        if not issubclass(kind, Splitting):
            raise InputError(
                f"--folds needs a recipe whose settings inherit Splitting, and {package}'s don't"
            )
        if taken := {"fold", "holdout"} & {*fixed, *axes}:
            raise InputError(f"--folds chooses the held-out rows itself, so leave out {flag(min(taken))}")
        if folds < 2:
            raise InputError("--folds is 2 or more")
        axes["fold"] = {f"fold={number}": [f"--fold={number}/{folds}"] for number in range(1, folds + 1)}
    if not axes:
        raise InputError("a sweep needs --vary, such as --vary lr=1e-5,3e-5, or --folds")
    for choice in product(*(axis.items() for axis in axes.values())):
        folder = out / ",".join(name for name, _ in choice)
        own = [*flags, *(word for _, words in choice for word in words), f"--out={folder}"]
        yield _Job(folder, ["train", recipes.short_name(package), *own], read_command(package, own))


def _as_flag(kind: type, name: str, value: str) -> list[str]:
    hint = get_type_hints(kind).get(name)
    if hint is bool:
        if value.lower() not in ("true", "false"):
            raise InputError(f"--vary {name} takes True or False, and not {value!r}")
        return [flag(name if value.lower() == "true" else f"no_{name}")]
    with suppress(InputError):  # Else it may be several values, as in betas=0.9 0.98.
        read_flags(kind, whole := without_credentials([f"{flag(name)}={value}"]))
        return whole
    return [flag(name), *value.split()]


def _in_a_name(value: str) -> str:
    """A value as part of a folder's name. One that has to be changed gets a digest, which keeps it apart."""
    value = without_credentials(["--data", value])[1]
    plain = re.sub(r"[^\w.+-]+", "_", value)[-_LONGEST_VALUE:]
    return value if plain == value else f"{plain}-{digest_value(value)[:4]}"


def _slots(jobs: list[_Job]) -> list[_Slot]:
    machine = jobs[0].settings
    each, count = machine.nproc or 1, count_gpus(machine)
    if not count:
        fitting = allowed_cores() // (each * max(job.settings.threads or 1 for job in jobs))
        return [_Slot([], [])] * (1 if machine.device == "cuda" else max(1, min(fitting, len(jobs))))
    if each > count:
        raise InputError(f"--nproc {each} needs as many GPUs for each run, but torch sees {count}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(count)))
    # A run takes the cores that it sees for its loader's workers.
    cores, slots = sorted(os.sched_getaffinity(0)), min(count // each, len(jobs))
    share = len(cores) // slots
    return [_Slot(gpus[n * each :][:each], cores[n * share :][:share]) for n in range(slots)]


def _train_all(jobs: list[_Job], which: str, package: str, command: Command) -> None:
    """Sets each job's status."""
    if not jobs:
        return
    free, machine = _slots(jobs), jobs[0].settings
    # No flag, since with --exact the threads are part of the run.
    os.environ["OMP_NUM_THREADS"] = str(max(1, allowed_cores() // (len(free) * (machine.nproc or 1))))
    _say(f"runs {which}: {len(jobs)}, {len(free)} at a time. Their output goes to {jobs[0].log.parent}.")
    # Importing can take longer than a small run's steps, so on a CPU it is done once, and the runs are
    # forked. CUDA doesn't survive a fork, and any import may have touched it.
    is_on_cpu = not free[0].gpus and machine.device != "cuda"
    if is_imported := is_on_cpu and sys.platform == "linux" and (machine.nproc or 1) == 1:
        process.ask_for_huge_pages()
        with process.fast_imports():
            process.load_torch()
            importlib.import_module("torch._dynamo")
            importlib.import_module(f"{package}.train" if recipes.is_built_in(package) else "common.training")

    waiting, said, has_asked = jobs.copy(), set[str](), False
    running: dict[BaseProcess, tuple[_Job, _Slot]] = {}
    try:
        while running or (waiting and not stopping.requested()):
            while free and waiting and not stopping.requested():
                job, slot = waiting.pop(0), free.pop(0)
                arguments = job, slot, package, command if is_imported else None
                child: BaseProcess = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
                child.start()
                running[child] = job, slot
            if stopping.requested() and not has_asked:
                has_asked = True
                for child in running:
                    child.terminate()
            wait([child.sentinel for child in running], timeout=0.2)
            for child in list(running):
                if (status := child.exitcode) is not None:
                    job, slot = running.pop(child)
                    free.append(slot)
                    # A signal ends a run only before that has begun.
                    job.status = Stopped.status if -status in stopping.STOP_SIGNALS else status
                    _tell(job, f"[{len(jobs) - len(waiting) - len(running)}/{len(jobs)}]", said)
    except KeyboardInterrupt:
        raise RunFailed("interrupted") from None
    finally:
        for child in running:
            child.kill()
            child.join()


def _run(job: _Job, slot: _Slot, package: str, command: Command | None) -> NoReturn:
    """In the run's own process. Without a `command`, it starts Python anew."""
    stopping.end_with_parent()
    os.setsid()  # Else the terminal's Ctrl-C would come as well as the sweep's signal.
    with job.log.open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if slot.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
    if slot.cores:
        os.sched_setaffinity(0, slot.cores)
    if not command:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if stopping.requested():
            sys.exit(Stopped.status)
        os.execv(sys.executable, [sys.executable, "-P", "-m", "common.cli", *job.arguments])
    # A run records the user's code as it is on disk, where that may have been edited since the sweep began.
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
    # A recipe's settings may have imported torch before the variable was set.
    sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    sys.argv[1:] = job.arguments
    command()


def _tell(job: _Job, place: str, said: set[str]) -> None:
    """Says how a run has ended, with those of its warnings and errors that no other run has had."""
    lines = job.log.read_text(errors="replace").splitlines()
    # Runs give the same warning with other figures.
    news = {re.sub(r"[\d.,]+", "", line): line for line in lines if line.startswith("warning: ")}
    if job.status == Stopped.status:
        outcome = "stopped"
    elif job.status:
        outcome = "failed" if job.status > 0 else f"was killed by signal {-job.status}, perhaps for memory"
        errors = [number for number, line in enumerate(lines) if line.startswith("error: ")]
        error = "\n".join(lines[errors[0] :]) if errors else f"See {job.log}."
        news[error] = error
    elif (score := (run := Run.read(job.folder)).validated) is not None:
        outcome = f"has validation {run.results['metric']} {score:.4g}"
    else:
        outcome = "has finished"
        news |= {} if run.results.get("best") else {_UNRANKED: _UNRANKED}
    _say(f"{place} {job.folder.name} {outcome}", *(text for kind, text in news.items() if kind not in said))
    said.update(news)


def _conclude(folders: list[Path], out: Path) -> None:
    compared, ranking = Sweep(folders), None
    _say("", *compared.as_text())
    with writing(out):
        if (best := compared.groups[0]).runs[0].fold and best.is_finished:
            try:
                check_file(out / _RANKING, "sweep", "--out")
            except InputError:
                _say(f"{out / _RANKING} stays, since it may have been edited. Remove it for a new one.")
            else:
                ranking = rank_mislabelled([run.folder for run in best.runs], out / _RANKING)
                keep_receipt(out / _RANKING, "sweep")
        compared.write_page(out / _PAGE, more=[ranking] if ranking else [])
    _say(*([ranking.title] if ranking else []), f"The curves are in {out / _PAGE}.")


def _say(*lines: str) -> None:
    with suppress(OSError):  # A closed pipe is no reason to end the runs.
        print(*lines, sep="\n", flush=True)
