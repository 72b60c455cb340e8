"""The report's part: a few validation texts, with their alignment, spectrograms and sound."""

from collections.abc import Iterator
from functools import partial

import torch

from common.data import seed_generators
from common.data.machine import to_device
from common.training import Exhibit, Picture, Scores, Sound
from common.training.evaluation import evaluating
from recipes.tacotron2.audio import as_wav
from recipes.tacotron2.data import Speech, collate
from recipes.tacotron2.vocoder import Vocoder, griffin_lim
from recipes.tacotron2.voice import Voice

_SHOWN = 3


def show(model: Voice, speech: Speech, _: Scores | None, vocode: Vocoder | None = None) -> Iterator[Exhibit]:
    from matplotlib.figure import Figure

    rows, audio = range(0, len(speech), -(-len(speech) // _SHOWN)), model.card.audio
    vocode = vocode or partial(griffin_lim, audio=audio)
    device = model.speakers.weight.device
    seed_generators(0, device)
    with torch.no_grad(), evaluating(model):
        spoken = model.speak(to_device(collate([speech[row] for row in rows]), device))
    for number, (row, utterance) in enumerate(zip(rows, spoken, strict=True), 1):
        figure = Figure(figsize=(11, 2.8))
        figure.subplots_adjust(0.06, 0.17, 0.99, 0.9, 0.2)
        panels = {
            model.card.layout.decoder + " (it did not stop)" * (not utterance.stopped): (
                utterance.attention,
                "step",
                "letter",
            ),
            "spoken": (utterance.mel, "frame", "band"),
            "recorded": (speech[row][2], "frame", "band"),
        }
        for axes, (title, (values, across, up)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            low, high = (0, 1) if up == "letter" else (-11.5, 2)
            axes.imshow(values.T, origin="lower", aspect="auto", interpolation="nearest", vmin=low, vmax=high)
            axes.set(title=title, xlabel=across, ylabel=up)
            axes.locator_params(integer=True, nbins=5)
        yield Picture.of_figure(f"Text {number}: {speech.transcripts[row]}", figure)
        yield Sound(f"Speech {number}", as_wav(vocode(utterance.mel), audio.sample_rate))
