"""Runs a command as `samestep` does, but in this process."""

import importlib
from unittest.mock import patch

from common.cli import commands, main
from common.cli.rank import call
from common.runtime.errors import Stopped
from support import CPU


def command(*words, world=CPU):
    """Returns whether it has finished."""

    def start(job):
        call(getattr(importlib.import_module(f"{job.package}.{job.module}"), job.function), job, world)

    with patch.object(commands, "start", start):
        try:
            commands.run(list(map(str, words)), main)
        except Stopped:
            return False
    return True
