"""What a model must remember of its training data, to read other data in the same way."""

from dataclasses import dataclass

from common.files.cards import ModelCard
from recipes.bert.formats.columns import Columns
from recipes.bert.labels import Labels


@dataclass(frozen=True)
class Schema(ModelCard):
    """The columns, labels and length limit of the training data."""

    file_name = "schema.json"
    is_versioned = False

    columns: Columns
    labels: Labels
    max_length: int
    metric: str
    """The one that this task is usually judged by."""
