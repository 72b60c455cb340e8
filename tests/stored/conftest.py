import os
import subprocess

import pytest

from support import ROOT

RELEASE = "45cd4ac"


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    """A folder with the packages of release 0.1."""
    archive = subprocess.run(["git", "archive", RELEASE, "common", "recipes"], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip(f"this copy of the project lacks commit {RELEASE}")
    archive.check_returncode()
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder
