"""Which of the two models a voice is."""

from pathlib import Path

from recipes.tacotron2.card import Card
from recipes.tacotron2.duration_model import DurationModel
from recipes.tacotron2.model import Tacotron2
from recipes.tacotron2.voice import Voice


def model_class(card: Card) -> type[Tacotron2 | DurationModel]:
    return DurationModel if card.layout.decoder == "durations" else Tacotron2


def load_voice(folder: Path) -> Voice:
    """The model in a run's final/ or best/, with either decoder."""
    return model_class(Card.load(folder)).load(folder)
