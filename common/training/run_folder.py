"""Finds a run's folder and claims it. A folder that holds another run, or is in use, is refused."""

import logging
import re
import shlex
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.core import checkpoints
from common.data.locks import Busy, locked
from common.files import outputs, revisions
from common.files.digest import digest_value
from common.runtime import runs
from common.runtime.atomic import recover_folder
from common.runtime.errors import InputError, NothingToResume, Unavailable
from common.runtime.runs import RUN_RECORD, as_json, holds_work, read_record, recorded_fork, write_record
from common.settings import Settings, flag
from common.settings.config_file import check_new_run, write_config
from common.settings.recipes import code_digest, is_built_in, short_name
from common.settings.stored import VERSION, Identity, StoredRun, began_as, read_run, stored_runs
from common.training.forking import keep_parent
from common.training.planning import as_inputs
from common.training.task import Task
from common.world import World

log = logging.getLogger(__name__)


class RunFolder:
    """Only rank 0 writes to the folder, so the nodes need not share it."""

    def __init__(self, recipe: str, settings: Settings, inputs: Mapping[str, str]) -> None:
        self._settings = settings
        self._identity = Identity(
            recipe=recipe,
            settings=as_json(settings.defining()),
            inputs={**inputs, **as_inputs(settings)},
            revisions=revisions.loaded(),
            # Whoever edits a recipe of their own wants a new run from the same command.
            code=None if is_built_in(recipe) else code_digest(recipe),
        )
        self.path = settings.out or self._find() or self._new_path()

    def _find(self) -> Path | None:
        """By the records, since a folder's name depends on the release that gave it."""
        now, settings = self._identity, self._settings
        stored = [run for run in stored_runs(now.recipe, type(settings)) if run.code == now.code]
        for run in stored:
            if run.has_settings(settings) and not (run.changed_inputs(now) or run.changed_revisions(now)):
                return run.folder
        # The command may mean one of these or a new run, so `is_finished` will refuse and ask for --out.
        for run in (run for run in stored if run.folder in settings.earlier_runs):
            if run.has_settings(settings) or not run.changed_inputs(now):
                return run.folder
        return None

    def _new_path(self) -> Path:
        data, fork, now = self._settings.data, self._settings.fork, self._identity
        name = re.sub(r"[^\w-]+", "_", data.absolute().name.partition(".")[0]) if data else "demo"
        tag = digest_value([now, fork and began_as(fork), self._settings.fork_step])[:8]
        return runs.RUNS / f"{short_name(now.recipe)}-{name}-{tag}"

    def _stored(self) -> StoredRun:
        return read_run(self.path, type(self._settings))

    def changes(self) -> list[str]:
        """In the settings and data, since the folder's run began."""
        return self._stored().changes(self._identity, self._settings)

    def check_ranks_agree(self, world: World) -> None:
        """Checks that all nodes have the same flags, data and checkpoint. Call on all ranks."""
        looks = world.local_rank == 0 and world.size > world.local_size
        newest = checkpoints.newest_step(self.path / "checkpoints") if looks else 0
        views = world.gather((self._identity, socket.gethostname(), newest))
        for rank, (identity, host, step) in enumerate(views):
            if changes := views[0][0].changes(identity):
                raise InputError(f"rank {rank} on {host} differs from rank 0:{_listed(changes)}")
            if step > views[0][2]:
                raise InputError(
                    f"{self.path} has a checkpoint of step {step} on {host}, but not on {views[0][1]}, where"
                    f" rank 0 would train those steps again. Copy it there, or share the folder."
                )

    def check_resumable(self) -> None:
        if not holds_work(self.path):
            raise NothingToResume(f"--resume-only: there is no run to resume in {self.path}")

    def check_unchanged(self) -> None:
        """For a command that only looks into the run. Changed code gets a warning."""
        if changes := self.changes():
            raise InputError(f"these are not the data and settings of {self.path}:{_listed(changes)}")
        if self._has_other_code():
            log.warning("the recipe's code has changed since %s was written", self.path)
        self._warn_of_other_release()

    def is_finished(self) -> bool:
        """Also refuses a folder that isn't this run's. It writes nothing."""
        if not (self.path / RUN_RECORD).exists():
            # A run that was killed while it claimed the folder left only hidden files.
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} is not a run folder, and not empty. Choose another --out.")
            outputs.check_outside_runs(self.path, "--out")
        if not holds_work(self.path):
            check_new_run(self._settings, self._identity)
            return False
        self._check_same_run()
        self._warn_of_other_release()
        return self._stored().is_finished

    def _check_same_run(self) -> None:
        stored, now = self._stored(), self._identity
        if changes := stored.changes(now, self._settings):
            fork, out = (shlex.join([name, str(self.path)]) for name in ("--fork", "--out"))
            advice = f"To go on from it with these changes, use {fork} and a new --out."
            if stored.changed_revisions(now):  # A fork would refuse that too.
                advice = "Give that revision, or a new --out."
            elif not self._settings.out and stored.changed_settings(now.settings):
                advice = f"The same command began it, under other defaults. Give {out}, or a new --out."
            elif not self._settings.out:
                advice += " A new --out alone starts a new run, with today's defaults."
            raise InputError(
                f"{self.path} holds a run with other data or settings:{_listed(changes)}\n{advice}"
            )
        if self._has_other_code() and not self._settings.accept_new_code:
            raise InputError(
                f"the recipe's code has changed since {self.path} was written. A new --out starts a new run."
                " To go on with that one under the new code, add --accept-new-code."
            )

    def _has_other_code(self) -> bool:
        stored, now = self._stored().code, self._identity.code
        return bool(stored and now and stored != now)

    def _warn_of_other_release(self) -> None:
        """No refusal, since the same command must resume a run after an upgrade."""
        now = self._shipped_code()
        if changed := [name for name, digest in self._stored().source.items() if now.get(name) != digest]:
            log.warning(
                f"the code of {' and '.join(changed)} has changed since {self.path} began, by an edit or an"
                " upgrade. The command still means that run. To train anew with today's code, give a new"
                " --out."
            )

    def _shipped_code(self) -> dict[str, str]:
        """An upgrade changes this code too, so it is no part of the run's identity."""
        names = [self._identity.recipe] * is_built_in(self._identity.recipe) + ["common"]
        return {name: digest for name in names if (digest := code_digest(name))}

    @contextmanager
    def claimed(self, task: Task | None = None) -> Iterator[None]:
        """Holds the folder against other jobs, and records the run in it."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(self.path / ".lock", wait=False))
            except Busy:
                # A lost node's lock expires, so a scheduler should try again.
                raise Unavailable(f"another job is running in {self.path}") from None
            except OSError as error:
                message = f"can't write to {self.path}: {error.strerror}. Choose another --out."
                raise InputError(message) from None
            if resumes := holds_work(self.path):
                self._check_same_run()  # Another job may have come and gone since `is_finished`.
            elif not self._repeats_the_fork():
                (self.path / runs.FORK_RECORD).unlink(missing_ok=True)
            record = self._resumed_record() if resumes else self._new_record()
            code = {"code": self._identity.code} if self._identity.code else {}
            if task and not resumes:  # For `compare`, which imports no recipe.
                record["unused"] = sorted(task.unused)
                record["lower_is_better"] = task.validation and task.validation.lower_is_better
            write_record(self.path / RUN_RECORD, record | code)
            self._write_config()
            recover_folder(self.path / "best")
            yield

    def _repeats_the_fork(self) -> bool:
        """Whether the run that saved nothing in this folder, if there is one, is this one."""
        if (self.path / RUN_RECORD).exists() and self.changes():
            return False
        fork, parent, step = recorded_fork(self.path), self._settings.fork, self._settings.fork_step
        if not (fork and parent):
            return True
        return Path(fork["parent"]).resolve() == parent.resolve() and step in (None, fork["step"])

    def _new_record(self) -> dict[str, Any]:
        settings, defaults = self._settings, self._settings.run_defaults
        stated = {
            "revisions": settings.revisions != (defaults or {}).get("revisions", ()),
            "fork_step": settings.fork_step is not None,
        }
        record = {key: getattr(self._identity, key) for key in ("recipe", "settings", "inputs", "revisions")}
        record |= {"version": VERSION, "source": self._shipped_code()}
        record["stated"] = [name for name, is_stated in stated.items() if is_stated]
        # A program that makes its own settings has no command, and so no defaults beneath one.
        return record | ({"defaults": as_json({"precision": "fp32", **defaults})} if defaults else {})

    def _resumed_record(self) -> dict[str, Any]:
        """That of the run's start, by which its forks know it, and the reading flags given since."""
        record, stored = read_record(self.path / RUN_RECORD), self._stored()
        if answers := stored.answers(self._identity.settings):
            given = ", ".join(f"{flag(name)} {value}" for name, value in sorted(answers.items()))
            log.warning("%s began when readers guessed, and keeps %s from now on", self.path, given)
            record["answers"] = stored.answered | answers
        return record

    def settle_fork(self, parent: Path) -> None:
        """Once the step to fork from is chosen, keeps all that a repeat of the fork needs."""
        if parent.resolve() != (copy := self.path / runs.PARENT_COPY).resolve():
            keep_parent(parent, recorded_fork(self.path)["step"], copy)
        self._write_config()

    def _write_config(self) -> None:
        """With what the run has settled since the command was read: its revisions, and where it forked."""
        commits = read_record(self.path / RUN_RECORD).get("revisions", {})
        settings = replace(self._settings, revisions=revisions.as_values(commits))
        if fork := recorded_fork(self.path):
            is_given = settings.fork and settings.fork.resolve() != (self.path / runs.PARENT_COPY).resolve()
            parent = settings.fork if is_given else Path(fork["parent"])
            settings = replace(settings, fork=parent, fork_step=fork["step"])
        write_config(self.path / runs.CONFIG, settings)


def predates_init_from(recipe: str, settings: Settings, inputs: Mapping[str, str]) -> bool:
    """Whether this run, or the one that it forks, began with an --init-from that the loop did not load."""
    run = RunFolder(recipe, replace(settings, earlier_runs=()), inputs).path
    folder = run if holds_work(run) else settings.fork
    stored = read_run(folder, type(settings)) if folder else None
    return stored is not None and stored.left_init_from_to_recipe(settings.init_from)


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
