"""Trains a voice: `launch/train.sh tacotron2 --data LJSpeech-1.1`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from common.cli import train_as_script
from common.data import seed_generators
from common.files import digest_file
from common.runtime.runs import model_folder
from common.speech.audio import as_wav
from common.speech.vocoder import Vocoder
from common.training import (
    Exhibit,
    Objective,
    Picture,
    Sound,
    Task,
    Validation,
    choose_metric,
    evaluating,
    kept_preprocessing,
    seed_weights,
    train,
)
from common.world import World
from recipes.tacotron2.config import Config
from recipes.tacotron2.data import Speech, collate_to_few_shapes, load_corpus
from recipes.tacotron2.model import Tacotron2, new_voice
from recipes.tacotron2.model.voice import Batch, Card, Voice, collate
from recipes.tacotron2.predict import METRICS, score


def objective(voice: Voice, guidance: float = 0.0) -> Objective:
    """Each term is a mean over the whole step's real frames, decoder steps or letters."""
    terms = voice.loss_terms(guidance)

    def sums(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        predicted = model(batch)
        return {name: term.sums(predicted, batch).sum() for name, term in terms.items()}

    def total(counts: Callable[[Batch], Tensor], batch: Batch) -> int:
        return int(counts(batch).sum())

    totals = {name: partial(total, term.counts) for name, term in terms.items()}
    # The attention decoder's loop has CUDA graphs of its own.
    return Objective(sums, totals, graphed=not isinstance(voice, Tacotron2))


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    config.check_decoder()
    metric = choose_metric(config.metric, "loss", METRICS[config.decoder])
    parent = Card.load(kept) if (kept := kept_preprocessing(config, world)) else None
    card, speech, val = load_corpus(config, parent)
    if parent:
        card.require_form_of(parent, "--fork: the run")
    sets = {"the training set": speech, "the validation set": val}
    inputs = {name: each.clips.digest() for name, each in sets.items() if each}
    vocoder = Vocoder(config, card.audio, world.device, is_strict=False)
    if config.vocoder:
        vocoder(speech[0][2])  # Warn of a misfit now, and not with the report.

    seed_weights(config.seed)
    model, on_gpu, added = new_voice(card), world.device.type == "cuda", []
    if isinstance(model, Tacotron2) and on_gpu and (config.cuda_graphs or config.exact):
        from recipes.tacotron2.speed.graphs import GraphedLoop  # Only a GPU needs that file.

        model.decoder.training_loop = GraphedLoop(world if config.cuda_graphs else None, config.exact)
    if config.init_from:
        added = model.adopt(source := model_folder(config.init_from))
        inputs["--init-from"] = digest_file(source / "model.safetensors")

    task = Task(
        recipe=__package__,
        inputs=inputs,
        dataset=speech,
        collate=collate_to_few_shapes if on_gpu and config.decoder == "durations" else collate,
        lengths=speech.clips.frames,
        length_unit="frames",
        objective=objective(model, config.guided_attention),
        named_rows=model.named_rows,
        save_preprocessing=card.save,
        loads_init_from=True,
        added=added,
        shared_rows={"val": val.shared} if val else {},
        evaluations={"val": partial(score, model, val, config, world)} if val else {},
        validation=Validation.on(["val"] if val else [], metric, lower=("loss", "distance")),
        export=model.save,
        describe=speech.describe,
        show=lambda _: show(model, val or speech, vocoder),
    )
    return model, task


def show(model: Voice, speech: Speech, vocoder: Vocoder) -> Iterator[Exhibit]:
    """For the report: three texts, with their alignment, spectrograms and sound."""
    from matplotlib.figure import Figure

    rows, device = range(0, len(speech), -(-len(speech) // 3)), model.speakers.weight.device
    seed_generators(0, device)
    with torch.no_grad(), evaluating(model):
        spoken = model.speak(Batch(*(part.to(device) for part in collate([speech[row] for row in rows]))))
    for number, (row, (mel, attention, stopped)) in enumerate(zip(rows, spoken, strict=True), 1):
        figure = Figure(figsize=(11, 2.8))
        figure.subplots_adjust(0.06, 0.17, 0.99, 0.9, 0.2)
        panels = [
            (model.card.layout.decoder + " (it did not stop)" * (not stopped), attention, "step", "letter"),
            ("spoken", mel, "frame", "band"),
            ("recorded", speech[row][2], "frame", "band"),
        ]
        for axes, (title, values, across, up) in zip(figure.subplots(1, 3), panels, strict=True):
            low, high = (0, 1) if up == "letter" else (-11.5, 2)
            axes.imshow(values.T, origin="lower", aspect="auto", interpolation="nearest", vmin=low, vmax=high)
            axes.set(title=title, xlabel=across, ylabel=up)
            axes.locator_params(integer=True, nbins=5)
        yield Picture.of_figure(f"Text {number}: {speech.clips[row].recording.text}", figure)
        yield Sound(f"Speech {number}", as_wav(vocoder(mel), model.card.audio.sample_rate))


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
