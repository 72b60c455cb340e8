"""Validation: the loss, how well attention aligns, and whether free-running speech stops."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.settings import Machine
from common.training import Scores, predict_rows
from common.world import World
from recipes.tacotron2 import loss
from recipes.tacotron2.data import Batch, Speech, collate
from recipes.tacotron2.model import Tacotron2

LOWER_IS_BETTER = {"loss": True, "alignment": False, "stopped": False}
"""For each metric that --metric may name."""
METRICS = tuple(LOWER_IS_BETTER)


def score(model: Tacotron2, speech: Speech, machine: Machine, world: World) -> Scores:
    rows = predict_rows(model, _judge, speech, machine, world, collate=collate, lengths=speech.frames)
    mel, stop, steps = (sum(row.pop(name) for row in rows) for name in ("mel", "stop", "steps"))
    metrics = {"loss": mel / int(speech.frames.sum()) + stop / steps}
    metrics |= {name: fmean(row[name] for row in rows) for name in ("alignment", "stopped")}
    return Scores(
        metrics,
        [{"file": file, "text": text} | row for (file, text), row in zip(speech.labels, rows, strict=True)],
    )


def _judge(model: Tacotron2, batch: Batch) -> Iterator[dict[str, Any]]:
    card, predicted = model.card, model(batch)
    sums = loss.mel_sums(predicted, batch, card), loss.stop_sums(predicted, batch, card)
    columns = (column.tolist() for column in (*sums, loss.steps_of(batch, card), batch.frames))
    for utterance, mel, stop, steps, frames in zip(model.speak(batch), *columns, strict=True):
        yield {
            "prediction": round(len(utterance.mel) / card.audio.frames_per_second, 3),
            "recorded": round(frames / card.audio.frames_per_second, 3),
            "stopped": utterance.stopped,
            "alignment": alignment_score(utterance.attention),
            "mel": mel,
            "stop": stop,
            "steps": steps,
        }


def alignment_score(attention: NDArray[np.float32]) -> float:
    """From 0 to 1, of steps by letters. Attention that is blurred, skips text or goes back scores low."""
    peaks = attention.argmax(1)
    # A step may cover several letters, so a peak's neighbours count as its own.
    near = np.abs(np.arange(attention.shape[1]) - peaks[:, None]) <= 1
    sharp, covered = (attention * near).sum(1).mean(), near.any(0).mean()
    onwards = (peaks >= np.maximum.accumulate(peaks) - 1).mean()
    return float(sharp * covered * onwards)
