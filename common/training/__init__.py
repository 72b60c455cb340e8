"""The shared loop, and the public parts that it is built from."""

import os

from common.core import checkpoints
from common.core.replica import evaluating
from common.data.fetching import Collate, Indexable
from common.reports.page import Exhibit, Listing, Marked, Picture, Sound
from common.training.classes import (
    AveragePrecision,
    by_class,
    class_metrics,
    confidence_of,
    precision_and_recall,
    rows_by_class,
)
from common.training.evaluation import (
    Input,
    predict_file,
    predict_rows,
    predict_set,
    report_scores,
    require_texts,
    score_sets,
    show_mistakes,
    show_samples,
    with_class_columns,
    write_predictions,
)
from common.training.exports import read_weights, save_weights
from common.training.graphs import Graphed, padded_size, padding_limit
from common.training.loop import train
from common.training.optimizers import learning_rate, make_optimizer, parameter_groups
from common.training.origins import kept_preprocessing, start_from
from common.training.step import Stepper
from common.training.task import (
    NamedRows,
    Objective,
    Scores,
    Task,
    Validation,
    WholeStepObjective,
    choose_metric,
    seed_weights,
)

# On a GPU, transformers would download kernels from the hub and run them, and swap them in at `eval()`.
# It reads this as it loads a model, which every recipe does after importing this package.
os.environ["USE_HUB_KERNELS"] = "NO"

__all__ = [
    "AveragePrecision",
    "Collate",
    "Exhibit",
    "Graphed",
    "Indexable",
    "Input",
    "Listing",
    "Marked",
    "NamedRows",
    "Objective",
    "Picture",
    "Scores",
    "Sound",
    "Stepper",
    "Task",
    "Validation",
    "WholeStepObjective",
    "by_class",
    "checkpoints",
    "choose_metric",
    "class_metrics",
    "confidence_of",
    "evaluating",
    "kept_preprocessing",
    "learning_rate",
    "make_optimizer",
    "padded_size",
    "padding_limit",
    "parameter_groups",
    "precision_and_recall",
    "predict_file",
    "predict_rows",
    "predict_set",
    "read_weights",
    "report_scores",
    "require_texts",
    "rows_by_class",
    "save_weights",
    "score_sets",
    "seed_weights",
    "show_mistakes",
    "show_samples",
    "start_from",
    "train",
    "with_class_columns",
    "write_predictions",
]
