"""Hosts of the tests' own: network namespaces that reach only each other."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import pytest

_numbers = count()


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)] + ["root"] * bool(os.geteuid())
    return [pytest.mark.cluster, pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")]


def ip(*words):
    return subprocess.run(["ip", *map(str, words)], check=True, capture_output=True, text=True).stdout


@contextmanager
def host():
    """The words that run a command on a new host. Only the test has started what runs there."""
    name = f"samestep-{os.getpid()}-{next(_numbers)}"
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "set", "lo", "up")
        # Unlike `ip netns exec`, this keeps /sys, where slurmd looks for cgroups.
        yield ["nsenter", f"--net=/run/netns/{name}"]
    finally:
        for process in processes_on([name]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        ip("netns", "delete", name)


def name_of(on_host):
    return on_host[-1].rpartition("/")[2]


def processes_on(on_host):
    found = []
    for pid in ip("netns", "pids", name_of(on_host)).split():
        with suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(int(pid)))
    return found
