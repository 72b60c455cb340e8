"""Gets a stop to the ranks and their exit status back, both of which launchers lose.

The supervisor and the ranks share a temporary folder, which holds:

  alive    locked by the supervisor; a rank that can lock it ends at once
  stop     asks the ranks to save and exit
  outcome  the status and message of the first rank to end
"""

import fcntl
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from common import stopping

_FOLDER_VARIABLE = "SAMESTEP_SUPERVISOR"
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 20


def supervise(command: list[str], environment: Mapping[str, str]) -> int:
    stopping.listen()
    with tempfile.TemporaryDirectory(prefix="samestep-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with (folder / "alive").open("w") as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
            # In a session of its own, the launcher does not get the terminal's Ctrl-C and kill the ranks.
            launcher = subprocess.Popen(
                command, env={**environment, _FOLDER_VARIABLE: name}, start_new_session=True
            )
            while launcher.poll() is None and not (folder / "outcome").exists():
                if stopping.requested():
                    (folder / "stop").touch()
                time.sleep(_POLL_SECONDS)
            status, message = 1, "error: the processes ended without a result; the launcher's report is above"
            if (folder / "outcome").exists():
                status, message = json.loads((folder / "outcome").read_text())
            if status in (0, 75):
                _wait(launcher)
        _wait(launcher)
        launcher.kill()
    if message:
        print(message, file=sys.stderr)
    return int(status)


def _wait(launcher: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(_EXIT_SECONDS)


def follow_supervisor() -> None:
    """In a rank: takes the supervisor's stop requests, and does not outlive it."""
    if _FOLDER_VARIABLE in os.environ:
        threading.Thread(target=_follow, args=[Path(os.environ[_FOLDER_VARIABLE])], daemon=True).start()


def _follow(folder: Path) -> None:
    with suppress(FileNotFoundError), (folder / "alive").open() as alive:
        while True:
            if (folder / "stop").exists():
                stopping.request()
            with suppress(BlockingIOError):
                fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
                break
            time.sleep(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)  # A killed supervisor has not.
    end_workers()
    os._exit(0)


def tell_supervisor(status: int, message: str) -> bool:
    """False if there is none. Only the first rank is heard: the others then fail because it has left."""
    if _FOLDER_VARIABLE not in os.environ:
        return False
    mine = Path(os.environ[_FOLDER_VARIABLE]) / f"outcome-{os.getpid()}"
    with suppress(FileExistsError, FileNotFoundError):
        mine.write_text(json.dumps([status, message]))
        mine.with_name("outcome").hardlink_to(mine)
    return True


def end_workers() -> None:
    """Loader workers ignore SIGTERM, with which Python would end them at exit."""
    for worker in multiprocessing.active_children():
        worker.kill()
