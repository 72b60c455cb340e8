"""Validation: the loss, how near freely spoken mels come to the recorded ones, and how attention behaves."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from common.settings import Machine
from common.training import Scores, predict_rows
from common.world import World
from recipes.tacotron2 import duration_loss, loss
from recipes.tacotron2.data import Batch, Speech, collate
from recipes.tacotron2.distance import distance
from recipes.tacotron2.judge import Judge
from recipes.tacotron2.model import Tacotron2
from recipes.tacotron2.voice import Voice

LOWER_IS_BETTER = {"loss": True, "distance": True, "alignment": False, "stopped": False}
"""For each metric that --metric may name."""
METRICS = tuple(LOWER_IS_BETTER)


def metrics_of(decoder: str) -> tuple[str, ...]:
    """A model with durations always aligns and stops."""
    return METRICS if decoder == "attention" else ("loss", "distance")


def score(model: Voice, speech: Speech, machine: Machine, world: World, judge: Judge | None = None) -> Scores:
    scoring = partial(_score_rows, judge=judge)
    rows = predict_rows(model, scoring, speech, machine, world, collate=collate, lengths=speech.frames)
    # Rows by terms by (sum, count).
    sums, counts = np.array([row.pop("terms") for row in rows]).sum(0).T
    metrics = {"loss": float((sums / counts).sum())}
    metrics |= {name: fmean(row[name] for row in rows) for name in metrics_of(model.card.layout.decoder)[1:]}
    if judge:
        for row, said in zip(rows, speech.transcripts, strict=True):
            row["errors"], row["words"] = judge.errors(row["heard"], said)
        metrics["word_errors"] = sum(row["errors"] for row in rows) / sum(row["words"] for row in rows)
    return Scores(
        metrics,
        [{"file": file, "text": text} | row for (file, text), row in zip(speech.labels, rows, strict=True)],
    )


def _score_rows(model: Voice, batch: Batch, judge: Judge | None) -> Iterator[dict[str, Any]]:
    terms = [list(zip(sums.tolist(), counts.tolist(), strict=True)) for sums, counts in _terms(model, batch)]
    spoken, rate = model.speak(batch), model.card.audio.frames_per_second
    heard = judge.hear([utterance.mel for utterance in spoken]) if judge else None
    for row, (utterance, frames) in enumerate(zip(spoken, batch.frames.tolist(), strict=True)):
        scores = {
            "prediction": round(len(utterance.mel) / rate, 3),
            "recorded": round(frames / rate, 3),
            "distance": distance(utterance.mel, batch.mels[row, :frames].numpy(force=True)),
            "terms": [term[row] for term in terms],
        }
        if isinstance(model, Tacotron2):
            scores |= {"stopped": utterance.stopped, "alignment": alignment_score(utterance.attention)}
        yield scores | ({"heard": heard[row]} if heard else {})


def _terms(model: Voice, batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """Each row's sum and count, for each term of the loss but the attention's guide."""
    predicted = model(batch)
    if isinstance(model, Tacotron2):
        given = predicted, batch, model.card
        return [(loss.mel_sums(*given), batch.frames), (loss.stop_sums(*given), loss.steps_of(*given[1:]))]
    sums = duration_loss.row_sums(predicted, batch)
    return [(sums[name], count(batch)) for name, count in duration_loss.COUNTS.items()]


def alignment_score(attention: NDArray[np.float32]) -> float:
    """From 0 to 1, of steps by letters. Attention that is blurred, skips text or goes back scores low."""
    peaks = attention.argmax(1)
    # A step may cover several letters, so a peak's neighbours count as its own.
    near = np.abs(np.arange(attention.shape[1]) - peaks[:, None]) <= 1
    sharp, covered = (attention * near).sum(1).mean(), near.any(0).mean()
    onwards = (peaks >= np.maximum.accumulate(peaks) - 1).mean()
    return float(sharp * covered * onwards)
