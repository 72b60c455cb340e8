"""The typed settings, their files and their kinds. Nothing here imports torch, so that --help is quick."""

from common.settings.kinds import (
    Amount,
    Count,
    Fraction,
    Free,
    Once,
    Whole,
    by_hardware,
    changed_default,
    flag,
)
from common.settings.machine import (
    ClassColumns,
    EvalSettings,
    Machine,
    PackSettings,
    PredictSettings,
    PredictToFile,
    Pretrained,
    PretrainedEncoder,
)
from common.settings.recipes import Recipe
from common.settings.shared import Settings

__all__ = [
    "Amount",
    "ClassColumns",
    "Count",
    "EvalSettings",
    "Fraction",
    "Free",
    "Machine",
    "Once",
    "PackSettings",
    "PredictSettings",
    "PredictToFile",
    "Pretrained",
    "PretrainedEncoder",
    "Recipe",
    "Settings",
    "Whole",
    "by_hardware",
    "changed_default",
    "flag",
]
