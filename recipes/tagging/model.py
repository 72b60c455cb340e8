"""The tagger: an encoder with a head on each token, its loss, and the scores that it gives."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForTokenClassification

from common.settings import Machine
from common.text import Batch, Encoder, TextModel, logits_of
from common.text.tagging import MARKED, transition
from common.training import predict_rows
from common.world import World
from recipes.tagging.config import Config, EvalConfig
from recipes.tagging.data import Card, rows_of


class Tagger(TextModel):
    def __init__(self, encoder: Encoder, card: Card, dropout: float | None = None, pack: bool = True) -> None:
        model = encoder.with_head(AutoModelForTokenClassification, card.tags, dropout)
        super().__init__(model, encoder.tokenizer, card.max_length, pack, per_token=True)
        self.card = card

    @classmethod
    def load(cls, folder: Path) -> "Tagger":
        return cls(Encoder(folder), Card.load(folder))

    @classmethod
    def as_it_is(cls, config: EvalConfig) -> "Tagger":
        """Opens --model with its own head. Its scheme is unknown, so any tag may follow any other."""
        encoder = Encoder(str(config.model))
        tags = encoder.as_it_is(config, per_token=True)
        marks_entities = all(tag == "O" or MARKED.fullmatch(tag) for tag in tags)
        transitions = {transition(*pair) for pair in product([*tags, "O"], repeat=2) if marks_entities}
        length = encoder.fitting_length(config.max_length)
        return cls(encoder, Card(tags, sorted(transitions), length, Config.overlap))

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.card.save(folder)

    def scores(
        self, texts: Sequence[Sequence[str]], machine: Machine, world: World
    ) -> list[NDArray[np.float32]]:
        """For each text, of any length, each word's log-probability of each tag."""
        parts = [np.zeros((0, len(self.card.tags)), np.float32)]
        if rows := list(rows_of(((words, [0] * len(words)) for words in texts), self.tokenizer, self.card)):
            batching = self.batching(machine, [len(window) for window, _ in rows])
            parts = predict_rows(self.model, _scores, rows, world=world, **batching)
        return np.split(np.concatenate(parts), np.cumsum(list(map(len, texts))))[:-1]


def _scores(model: Any, batch: Batch) -> list[NDArray[np.float32]]:
    """For each row, the log-probabilities of the words that count in it."""
    scores = logits_of(model, batch).log_softmax(1).cpu()
    return [part.numpy() for part in scores.split(batch["targets_a_row"].tolist())]


def loss_sum(model: Any, batch: Batch) -> dict[str, Tensor]:
    return {"loss": cross_entropy(logits_of(model, batch), batch["targets"], reduction="sum")}
