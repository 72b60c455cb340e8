"""The shared loop, and the public parts that it is built from."""

from common.training.evaluation import Scores, predict_rows, report_scores
from common.training.exhibits import Exhibit, Listing, Picture, Sound
from common.training.loop import train
from common.training.step import Stepper
from common.training.task import Objective, Task, Validation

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
    "predict_rows",
    "report_scores",
    "train",
]
