"""The typed settings, their files and their kinds. Nothing here imports torch, so that --help is quick."""

from common.settings.shared import (
    ClassColumns,
    EvalSettings,
    Machine,
    PackSettings,
    PredictSettings,
    PredictToFile,
    Recipe,
    Settings,
    flag,
)

__all__ = [
    "ClassColumns",
    "EvalSettings",
    "Machine",
    "PackSettings",
    "PredictSettings",
    "PredictToFile",
    "Recipe",
    "Settings",
    "flag",
]
