import importlib
import sys
from pathlib import Path

import pytest

from common.cli import recipes
from support import results, train_recipe
from toy.every_recipe import tiny


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path


def test_the_recipe_packs_and_trains_without_its_jpeg_tricks(here):
    recipes.copy("imagenet", "unhurried")
    Path("unhurried/fast_jpeg.py").unlink()
    Path("unhurried/gpu_jpeg.py").unlink()
    views = Path("unhurried/views.py")
    lines = views.read_text().splitlines(keepends=True)
    kept = [line for line in lines if "Delete this line with fast_jpeg.py" not in line]
    assert len(kept) == len(lines) - 2
    views.write_text("".join(kept))
    assert not [path for path in Path("unhurried").rglob("*.py") if "fast_jpeg" in path.read_text()]

    flags = tiny("imagenet", here)[1]
    package = recipes.package_of("unhurried")
    config = importlib.import_module(f"{package}.config").PackConfig
    importlib.import_module(f"{package}.pack").pack(
        config(data=here / "data", out=here / "shards", max_size=40)
    )
    train_recipe("unhurried", [*flags, "--data", "shards", "--max-steps", 2, "--out", "run"])
    assert results(here / "run")["step"] == 2
