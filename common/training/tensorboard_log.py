"""`--tensorboard`: the logged numbers as TensorBoard's event files."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.runtime.errors import InputError

log = logging.getLogger(__name__)


def summary_writer() -> Any:
    """The class. Call it early, so that a missing package does not wait for the first step."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("--tensorboard needs the tensorboard extra: pip install tensorboard") from None
    return SummaryWriter


class TensorBoardLog:
    """For rank 0. Whatever goes wrong in writing, training goes on."""

    def __init__(self, folder: Path, done: int) -> None:
        # After a kill, the steps since the last checkpoint come again, and replace the ones that were lost.
        self._writer = summary_writer()(str(folder / "tensorboard"), purge_step=done + 1)

    def log(self, entry: Mapping[str, Any]) -> None:
        numbers: dict[str, float] = {}
        for name, value in entry.items():
            inner = value.items() if isinstance(value, Mapping) else [("", value)]
            numbers |= {
                f"{name}/{key}".removesuffix("/"): v for key, v in inner if isinstance(v, int | float)
            }
        step = numbers.pop("step")
        try:
            for name, number in numbers.items() if self._writer else ():
                self._writer.add_scalar(name, number, step)
        except OSError as error:
            log.warning("TensorBoard's files can't be written, and the run goes on without them: %s", error)
            self._writer = None

    def close(self) -> None:
        if self._writer:
            self._writer.close()
