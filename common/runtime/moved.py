"""Keeps released names importable from where they were, so that the tree shows only today's layout.

A project that has begun as a copy of this one can delete this file, and its call in common/__init__.py.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

MOVED = {
    "common.config_file": "common.settings.config_file",
    "common.data.buckets": "common.data.drop_in.buckets",
    "common.data.proxy": "common.data.drop_in.proxy",
    "common.data.retrofit": "common.data.drop_in.retrofit",
    "common.data.samplers": "common.data.drop_in.samplers",
    "common.errors": "common.runtime.errors",
    "common.imports": "common.runtime.imports",
    "common.launch_settings": "common.settings.launch",
    "common.launched": "common.runtime.launched",
    "common.logs": "common.runtime.logs",
    "common.runs": "common.runtime.runs",
    "common.setting_types": "common.settings.kinds",
    "common.stopping": "common.runtime.stopping",
    "common.training.exhibits": "common.reports.exhibits",
    "common.training.report": "common.reports.run_report",
    "recipes.bert.columns": "recipes.bert.formats.columns",
    "recipes.bert.examples": "recipes.bert.formats.examples",
    "recipes.bert.splits": "recipes.bert.formats.splits",
    "recipes.imagenet.kaggle": "recipes.imagenet.formats.kaggle",
    "recipes.imagenet.named": "recipes.imagenet.formats.named",
    "recipes.mnist.idx": "recipes.mnist.formats.idx",
    "recipes.tacotron2.lists": "recipes.tacotron2.formats.lists",
    "recipes.translation.languages": "recipes.translation.formats.languages",
    "recipes.translation.pairs": "recipes.translation.formats.pairs",
    "recipes.translation.splits": "recipes.translation.formats.splits",
    "common.files.delimited:usual_width": "common.files.quoting:usual_width",
    "common.training.progress:restore": "common.training.starting:restore",
    "recipes.bert.splits:hold_out": "recipes.bert.data:hold_out",
    "recipes.bert.columns:is_cola": "recipes.bert.formats.glue:is_cola",
    "recipes.bert.columns:is_qqp": "recipes.bert.formats.glue:is_qqp",
    "recipes.bert.model:log": "common.text.encoder:log",
    "recipes.bert.tokens:digest_tokenizer": "common.text.encoder:digest_tokenizer",
    "recipes.bert.predict:log": "common.training.predicting:log",
    "recipes.imagenet.predict:log": "common.training.predicting:log",
    "recipes.tacotron2.card:normalised": "recipes.tacotron2.text:normalised",
    "recipes.translation.tokens:log": "recipes.translation.data:log",
    "recipes.translation.predict:log": "common.training.predicting:log",
}
"""From an old place to today's. A place is a `module`, or a `module:name` where only that has moved."""


def serve_old_names() -> None:
    # First, since it also has a hand in loading the modules that have lost a name.
    sys.meta_path.insert(0, _Finder())


def _moved_from(module: str) -> dict[str, str]:
    return {old.partition(":")[2]: new for old, new in MOVED.items() if old.startswith(f"{module}:")}


def _look_up(module: str, name: str) -> Any:
    """A module's `__getattr__`, for the names that it no longer has."""
    for old, new in MOVED.items():
        old_module, _, old_name = old.partition(":")
        # A name that left a module before the module moved is asked for under the module's new name.
        if old_name == name and module in (old_module, MOVED.get(old_module)):
            new_module, _, new_name = new.partition(":")
            return getattr(importlib.import_module(new_module), new_name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MOVED:
            return ModuleSpec(name, _Alias())
        if not name.startswith(("common.", "recipes.")) or not _moved_from(name):
            return None
        if not (spec := PathFinder.find_spec(name, path)):  # All its names have gone to other modules.
            spec = ModuleSpec(name, _Alias())
        loader: Any = spec.loader
        loader.create_module = _with_old_names
        return spec


def _with_old_names(spec: ModuleSpec) -> ModuleType:
    module = ModuleType(spec.name)
    vars(module)["__getattr__"] = partial(_look_up, spec.name)
    return module


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        if new_name := MOVED.get(module.__name__):
            today = importlib.import_module(new_name)
            if _moved_from(module.__name__):
                vars(today)["__getattr__"] = partial(_look_up, new_name)
            # The import statement gives whatever is in here by the end, so both names mean one module.
            sys.modules[module.__name__] = today
