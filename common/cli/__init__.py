"""The `samestep` command. Only a process that computes imports torch."""

from common.cli.entry import main, train_as_script

__all__ = ["main", "train_as_script"]
