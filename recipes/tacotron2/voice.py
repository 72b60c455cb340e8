"""What the two models share: how they are saved and loaded, and what they say."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common.runtime.errors import InputError
from common.settings import flag
from common.training.exports import read_weights, save_weights
from recipes.tacotron2.card import Card
from recipes.tacotron2.data import Batch

# Speech has about these log-mels. The layers learn faster on values near 0 and 1.
CENTRE, SPREAD = -5.0, 2.5

_FREE_TO_CHANGE = ("dropout", "trim_db", "guide")


class Utterance(NamedTuple):
    mel: NDArray[np.float32]
    attention: NDArray[np.float32]
    """Steps by letters."""
    stopped: bool
    """By itself, and not at the length cap."""


class Voice(nn.Module):
    """A model from letters to a log-mel spectrogram. With phonemes, a letter is one symbol of the IPA."""

    card: Card
    speakers: nn.Embedding

    def speak(self, batch: Batch, max_seconds: float | None = None) -> list[Utterance]:
        """Uses only the batch's letters and speakers."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        save_weights(self, folder)
        self.card.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = cls(Card.load(folder))
        model.adopt(folder)
        return model

    def adopt(self, folder: Path) -> None:
        """Takes a saved model's weights. Letters and speakers go by name, and new ones start afresh."""
        theirs, weights = Card.load(folder), read_weights(folder)
        before, now = (asdict(card.audio) | asdict(card.layout) for card in (theirs, self.card))
        changed = {name: before[name] for name in now if before[name] != now[name]}
        if theirs.reads_phonemes != self.card.reads_phonemes:
            changed["text"] = theirs.text
        if needed := [f"{flag(name)} {old}" for name, old in changed.items() if name not in _FREE_TO_CHANGE]:
            raise InputError(f"--init-from: {folder} needs {' '.join(needed)}")
        if "guide" in changed:  # Only one of the two may have an aligner, which speaking does not need.
            weights = {name: value for name, value in weights.items() if not name.startswith("aligner.")}
            weights |= {
                name: value for name, value in self.state_dict().items() if name.startswith("aligner.")
            }
        marks = ["padding", "end"]
        tables = {
            "encoder.embedding.weight": ([*marks, *theirs.alphabet], [*marks, *self.card.alphabet]),
            "speakers.weight": (theirs.speakers, self.card.speakers),
        }
        try:
            # A new voice starts in the middle of the known ones.
            self.speakers.weight.detach().copy_(weights["speakers.weight"].mean(0))
            for table, (old, new) in tables.items():
                rows = zip(new, self.get_parameter(table).detach(), strict=True)
                weights[table] = torch.stack(
                    [weights[table][old.index(n)] if n in old else row for n, row in rows]
                )
            self.load_state_dict(weights)
        except (KeyError, IndexError, RuntimeError) as error:
            raise InputError(f"the weights in {folder} don't fit its voice.json: {error}") from None


def within(lengths: Tensor, size: int) -> Tensor:
    """Rows by positions: true where there is no padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
