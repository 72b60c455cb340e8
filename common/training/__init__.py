"""The shared loop, and the public parts that it is built from."""

from common.reports.exhibits import Exhibit, Listing, Picture, Sound
from common.training.evaluation import Scores, predict_rows, report_scores
from common.training.loop import train
from common.training.optimizers import learning_rate, make_optimizer, parameter_groups
from common.training.predicting import write_predictions
from common.training.step import Stepper
from common.training.task import Objective, Task, Validation, WholeStepObjective, choose_metric, seed_weights

__all__ = [
    "Exhibit",
    "Listing",
    "Objective",
    "Picture",
    "Scores",
    "Sound",
    "Stepper",
    "Task",
    "Validation",
    "WholeStepObjective",
    "choose_metric",
    "learning_rate",
    "make_optimizer",
    "parameter_groups",
    "predict_rows",
    "report_scores",
    "seed_weights",
    "train",
    "write_predictions",
]
