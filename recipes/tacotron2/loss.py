"""Tacotron 2's loss terms, as a sum for each row. Padding is in none of them."""

import torch
from torch import Tensor
from torch.nn import functional

from recipes.tacotron2.card import PAD, Card
from recipes.tacotron2.data import Batch
from recipes.tacotron2.model import Prediction
from recipes.tacotron2.voice import SPREAD, within

# Guided attention (Tachibana et al., 2018) is free within about this share of the diagonal.
_BAND = 0.2


def steps_of(batch: Batch, card: Card) -> Tensor:
    return -(-batch.frames // card.layout.frames_per_step)


def mel_sums(predicted: Prediction, batch: Batch, card: Card) -> Tensor:
    """Over frames, of the mean error over bands, before and after the post-net."""
    errors = [(mels - batch.mels) / SPREAD for mels in (predicted.rough, predicted.mels)]
    by_frame = sum((error.square() if card.mel_loss == "mse" else error.abs()).mean(2) for error in errors)
    return (by_frame * within(batch.frames, batch.mels.shape[1])).sum(1)


def stop_sums(predicted: Prediction, batch: Batch, card: Card) -> Tensor:
    """Over steps. With the padding masked, a row has one step that says stop, so that one weighs more."""
    steps, size = steps_of(batch, card), predicted.stops.shape[1]
    is_real, goes_on = within(steps, size), within(steps - 1, size)
    weights = torch.where(goes_on, 1.0, card.stop_weight) * is_real
    return functional.binary_cross_entropy_with_logits(
        predicted.stops, (~goes_on).float(), weights, reduction="none"
    ).sum(1)


def off_diagonal_sums(predicted: Prediction, batch: Batch, card: Card) -> Tensor:
    """Over steps, of the attention that lies far from where an even pace would put it."""
    steps, letters, attention = steps_of(batch, card), (batch.letters != PAD).sum(1), predicted.attention
    in_time, in_text = (
        (torch.arange(size, device=attention.device) + 0.5) / lengths[:, None]
        for size, lengths in zip(attention.shape[1:], (steps, letters), strict=True)
    )
    cost = 1 - torch.exp(-(in_time[:, :, None] - in_text[:, None]).square() / (2 * _BAND**2))
    return ((attention * cost).sum(2) * within(steps, attention.shape[1])).sum(1)


def off_path_sums(predicted: Prediction, batch: Batch, card: Card) -> Tensor:
    """Over steps, of the cross-entropy between the attention and the letters of the step's frames."""
    assert predicted.alignment
    rate, path = card.layout.frames_per_step, predicted.alignment.path
    wanted = functional.pad(path, (0, 0, 0, -path.shape[1] % rate)).unflatten(1, (-1, rate)).mean(2)
    return -(wanted * (predicted.attention + 1e-6).log()).sum((1, 2))
