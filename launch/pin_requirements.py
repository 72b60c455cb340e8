"""Writes launch/requirements.txt, the image's pinned dependencies. Run it on Linux with the oldest Python."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--dry-run",
        "--ignore-installed",
        "--quiet",
        "--report",
        "-",
    ]
    chosen = json.loads(subprocess.run([*pip, *wanted], check=True, stdout=subprocess.PIPE).stdout)["install"]
    pins = sorted(f"{each['metadata']['name'].lower()}=={each['metadata']['version']}\n" for each in chosen)
    (ROOT / "launch/requirements.txt").write_text("# Written by pin_requirements.py.\n" + "".join(pins))
