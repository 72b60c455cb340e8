"""Which recipes there are. It imports none of them, nor any library."""

import importlib.util
import os
import pkgutil
from pathlib import Path


def names() -> list[str]:
    """The built-in recipes, and then those in the working folder."""
    return list(dict.fromkeys([*built_in_names(), *own_names()]))


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent


def built_in_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules([str(folder_of("recipes"))]) if module.ispkg)


def own_names() -> list[str]:
    files = ("__init__.py", "config.py", "train.py")
    # Unlike Path's, this isfile passes over a folder that can't be entered.
    return sorted(
        folder.name
        for folder in Path().glob("*/")
        if "." not in folder.name and all(os.path.isfile(folder / file) for file in files)  # noqa: PTH113
    )
