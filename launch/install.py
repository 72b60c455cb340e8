"""Makes .venv and installs the project in it, unless that is done. Arguments name extras, such as `test`."""

import fcntl
import hashlib
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"


def main(extras: list[str]) -> None:
    # A stamp is written last, so an install that was interrupted is done again.
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamps = [VENV / f"installed-{name}" for name in ("project", *extras)]

    def installed() -> bool:
        return all(stamp.exists() and stamp.read_text() == wanted for stamp in stamps)

    if installed():
        return
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if installed():
            return
        print(f"Installing samestep into {VENV}. The first time, this takes a few minutes.", flush=True)
        if not (VENV / "bin" / "pip").exists() or not (VENV / "bin" / "python").exists():
            venv.create(VENV, with_pip=True, symlinks=True)
        project = f".[{','.join(extras)}]" if extras else "."
        pip = [str(VENV / "bin" / "python"), "-m", "pip", "install", "--quiet", "--editable", project]
        subprocess.run(pip, cwd=ROOT, check=True)
        for stamp in stamps:
            stamp.write_text(wanted)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"error: the install failed: {error}\nTo use an environment of your own, set SAMESTEP_PYTHON."
        )
