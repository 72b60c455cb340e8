"""Programs and copied recipes that were written against release 0.1 must keep working."""

import importlib
import shutil
import sys

import griffe
import pytest

from support import ROOT, python_path, results, run
from toy.every_recipe import tiny

PACKAGES = ("common", "recipes")


def load(package, folder):
    loaded = griffe.load(package, search_paths=[folder], try_relative_path=False, allow_inspection=False)
    for module in modules_of(loaded):
        module.exports = None  # A name without an underscore is public, even if __all__ leaves it out.
    return loaded


def modules_of(module):
    yield module
    for member in module.members.values():
        if not member.is_alias and member.is_module and not member.name.startswith("_"):
            yield from modules_of(member)


def breaks(old, new):
    def is_harmless(change):
        if change.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
            return str(change.new_value.default) == f"by_hardware({change.old_value.default})"
        # That is the source text of an assignment, which is no part of an interface.
        return change.kind is griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE

    return [change.explain() for change in griffe.find_breaking_changes(old, new) if not is_harmless(change)]


@pytest.mark.parametrize("package", PACKAGES)
def test_functions_classes_and_parameters_are_as_released(package, released_code):
    assert breaks(load(package, released_code), load(package, ROOT)) == []


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("settings.py", "lr: Amount = 1e-3", "lr: Amount = 2e-3"),
        ("settings.py", "def flag(name", "def flag(setting"),
        ("cli/launch.py", "def start(", "def begin("),
    ],
)
def test_a_break_is_noticed(released_code, tmp_path, file, old, new):
    changed = shutil.copytree(released_code / "common", tmp_path / "common") / file
    changed.write_text(changed.read_text().replace(old, new))
    assert breaks(load("common", released_code), load("common", tmp_path))


@pytest.mark.parametrize("package", PACKAGES)
def test_every_released_name_is_importable_from_where_it_was(package, released_code):
    released = griffe.load(package, search_paths=[released_code], try_relative_path=False)
    missing = []
    for module in modules_of(released):
        if module.path == "common.world.horovod" and not importlib.util.find_spec("horovod"):
            continue
        names = [n for n, member in module.members.items() if not member.is_alias and not member.is_module]
        names = [name for name in [*names, *map(str, module.exports or ())] if not name.startswith("_")]
        today = importlib.import_module(module.path)
        missing += [f"{module.path}.{name}" for name in names if not hasattr(today, name)]
    assert missing == []


def test_recipes_that_the_release_copied_train_on_todays_library(released_code, tmp_path):
    script = "import sys, support; sys.exit(not all(support.run_command(*command) for command in {}))"
    commands = []
    for name in ("bert", "imagenet", "mnist", "tacotron2", "translation"):
        copying = [sys.executable, "-P", "-m", "common.cli", "new", f"my_{name}", "--from", name]
        run(*copying, cwd=tmp_path, env={"PYTHONPATH": python_path(released_code)})
        flags = [*tiny(name, tmp_path / f"{name}-data")[1], "--max-steps", 2, "--out", f"{name}-run"]
        commands.append((f"my_{name}", list(map(str, flags))))
    run(sys.executable, "-c", script.format(commands), cwd=tmp_path)
    assert [results(tmp_path / flags[-1])["step"] for _, flags in commands] == [2] * 5
