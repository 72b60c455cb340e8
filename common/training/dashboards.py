"""Sends a run's numbers to Weights & Biases and TensorBoard. If that fails, training goes on.

What leaves the machine, for wandb or in a model card, has only the last part of any path: its "bare name".
"""

import logging
import os
import re
import secrets
import shlex
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path, PurePosixPath
from queue import SimpleQueue
from typing import Any, Literal, cast, get_args, get_origin

import psutil

from common.reports.page import Exhibit, Listing, Marked, Picture
from common.runtime.atomic import write_text
from common.runtime.errors import InputError
from common.settings import Settings
from common.settings.kinds import types_of

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 15
# By itself, the client also sends what is printed, the command line, the host's and the user's names, the
# code's path and git remote, the container's image, the installed packages and the hardware.
_NOTHING_ELSE: dict[str, Any] = {
    "console": "off",
    "host": "",
    "docker": "",
    "program": "samestep",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}

_HUB_NAME = re.compile(r"(hf[-_]hub:)?\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")
_ADDRESS = re.compile(r"\w+://[^/?#]*([^?#]*)")


class WandbLog:
    """Rank 0's wandb client. It runs in a thread of its own, since it blocks while its server is away."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # Early Python 3.11 can fail when two threads import at once. The thread reports a missing wandb.
        with suppress(Exception):
            import wandb  # noqa: F401
        self._sends_samples = settings.wandb_samples
        self._entries: SimpleQueue[Mapping[str, Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send, args=[folder, settings], daemon=True)
        self._thread.start()

    def log(self, entry: Mapping[str, Any]) -> None:
        if self._thread.is_alive():
            self._entries.put(entry)

    def show(self, step: int, exhibits: Sequence[Exhibit]) -> None:
        if exhibits and self._sends_samples:
            self.log({"step": step, "exhibits": exhibits})

    def close(self) -> None:
        self._entries.put(None)
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            log.warning("wandb has not answered in %d s; metrics.jsonl holds everything", _CLOSING_SECONDS)
            # Else the client's exit hook would wait for its helper process, past a scheduler's patience.
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.name() == "wandb-core":
                        child.kill()

    def _send(self, folder: Path, settings: Settings) -> None:
        try:
            run = _open_run(folder, settings)
            while (entry := self._entries.get()) is not None:
                values = _numbers(entry)
                for exhibit in entry.get("exhibits", ()):
                    # wandb makes a file name of the key.
                    name = re.sub(r"\W+", "_", exhibit.title.partition(":")[0])
                    values[name] = _as_media(exhibit, Path(run.dir).parent)
                run.log(values)
            run.finish()
        except Exception as error:
            log.warning("wandb failed, and the run goes on without it: %s", error)


def _numbers(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out any text, such as the reason for which a step was skipped."""
    return {
        name: _numbers(value) if isinstance(value, Mapping) else value
        for name, value in entry.items()
        if isinstance(value, Mapping | Real)
    }


def _as_media(exhibit: Exhibit, scratch: Path) -> Any:
    import wandb

    if isinstance(exhibit, Listing):

        def plain(cell: Any) -> Any:
            if isinstance(cell, Picture):
                return _as_media(cell, scratch)
            return str(cell) if isinstance(cell, Marked) else cell

        return wandb.Table(list(exhibit.columns), [list(map(plain, row)) for row in exhibit.rows])
    path = scratch / secrets.token_hex(8)
    if isinstance(exhibit, Picture):
        path.with_suffix(".png").write_bytes(exhibit.png)
        return wandb.Image(f"{path}.png", caption=exhibit.title)
    path.with_suffix(".wav").write_bytes(exhibit.wav)
    return wandb.Audio(f"{path}.wav", caption=exhibit.title)


def _open_run(folder: Path, settings: Settings) -> Any:
    import wandb

    # The id lies in the run folder, so that a resume goes on in the same wandb run.
    if not (stored := folder / "wandb-id").exists():
        write_text(stored, secrets.token_hex(8))
    entity, _, project = str(settings.wandb).rpartition("/")
    # The client would add a config-defaults.yaml from the working folder, and has no setting against that.
    wandb.Config._load_defaults = lambda _: None  # type: ignore[attr-defined]
    run = wandb.init(
        entity=entity or None,
        project=project,
        id=stored.read_text().strip(),
        resume="allow",
        name=folder.absolute().name,
        dir=folder,
        config=_config(settings),
        allow_val_change=True,
        settings=wandb.Settings(quiet=True, **_NOTHING_ELSE),
    )
    # wandb's own step may only rise, but after a kill the steps since the last checkpoint come again.
    run.define_metric("*", step_metric="step")
    return run


def _config(settings: Settings) -> dict[str, Any]:
    """Numbers, switches, fixed choices and the model's name. Other texts may be paths, or from the data."""
    hints = types_of(cast(type, type(settings)))
    config = {name: value for name, value in settings.lasting().items() if _is_public(value, hints[name])}
    config["preset"] = settings.preset
    if model := getattr(settings, "model", None):
        config["model"] = bare_name(model, settings)
    return config


def _is_public(value: object, hint: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_public(each, hint) for each in value)
    if get_origin(hint) is Literal and value in get_args(hint):
        return True
    is_plain = value is None or isinstance(value, int | float)
    return is_plain or any(_is_public(value, inner) for inner in get_args(hint))


def summary_writer() -> Any:
    """TensorBoard's writer class. Call it early, to name a missing package before the first step."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("--tensorboard needs the tensorboard extra: pip install tensorboard") from None
    return SummaryWriter


class TensorBoardLog:
    """Rank 0's event files for TensorBoard."""

    def __init__(self, folder: Path, done: int) -> None:
        # After a kill, the steps since the last checkpoint come again, and replace the ones that were lost.
        self._writer = summary_writer()(str(folder / "tensorboard"), purge_step=done + 1)

    def log(self, entry: Mapping[str, Any]) -> None:
        try:
            for name, value in _numbers(entry).items() if self._writer else ():
                for key, number in value.items() if isinstance(value, Mapping) else [("", value)]:
                    if name != "step":
                        self._writer.add_scalar(f"{name}/{key}".removesuffix("/"), number, entry["step"])
        except OSError as error:
            log.warning("TensorBoard's files can't be written, and the run goes on without them: %s", error)
            self._writer = None

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def bare_name(value: object, settings: Settings) -> str:
    """A name on the Hugging Face hub stays whole. Any other text with a slash counts as a path."""
    text, paths = str(value), [str(each) for each in vars(settings).values() if isinstance(each, Path)]
    is_path = text in paths or any(os.path.lexists(Path(top, text)) for top in (".", settings.data or "."))
    if "/" not in text or text == "/" or (_HUB_NAME.fullmatch(text) and not is_path):
        return text
    # An address loses its bucket or host, and its query, which may be a signature.
    path = found[1] if (found := _ADDRESS.search(text)) else text
    return PurePosixPath(path).name or "FOLDER"


def bare_command(command: str, settings: Settings) -> str:
    words = []
    for word in shlex.split(command):
        flag = found[0] if (found := re.match(r"--[\w-]+=", word)) else ""
        words.append(flag + bare_name(word.removeprefix(flag), settings))
    return shlex.join(words)
