"""`samestep export`: a model with durations and its vocoder as one ONNX graph, in Piper's form."""

import json
import logging
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from common.runtime import InputError, RunFailed
from common.serving.onnx import exported
from common.speech import Vocoding
from common.speech.text import voice_of
from common.speech.vocoder import Vocoder
from recipes.tacotron2.model import DurationModel, load_voice
from recipes.tacotron2.model.voice import END, FIRST_LETTER, PAUSE_SECONDS, Card, collate

log = logging.getLogger(__name__)


class _Graph(nn.Module):
    def __init__(self, model: DurationModel, generator: nn.Module, scale: float) -> None:
        super().__init__()
        self.model, self.generator, self.scale = model, generator, scale
        # Piper joins sentences as they are, and our recordings have lost the silence at their ends.
        self.pause = round(PAUSE_SECONDS * model.card.audio.sample_rate)

    def forward(self, letters: Tensor, lengths: Tensor, scales: Tensor, sid: Tensor | None = None) -> Tensor:
        """Piper's inputs, for one text. The second scale is the length's, and the others are for noise."""
        mels, _ = self.model.generate(letters, letters.new_zeros(1) if sid is None else sid, 1 / scales[1])
        return functional.pad(self.generator(mels / self.scale), (0, self.pause))[:, None]


def to_piper(folder: Path, out: Path, **options: Any) -> None:
    """Names the two files for the run, since Piper's voices lie side by side."""
    _write(folder, out / f"{folder.resolve().parent.name}.onnx", **options)


def to_onnx(folder: Path, out: Path, **options: Any) -> None:
    _write(folder, out / "model.onnx", **options)


def _write(folder: Path, path: Path, check_vocoder: bool = True, **vocoding: Any) -> None:
    model = load_voice(folder).eval()
    if not isinstance(model, DurationModel):
        raise InputError(
            "only a model with --decoder durations can be exported, and this one has attention."
            " The presets quick, laptop and large have durations."
        )
    card = model.card
    vocoder = Vocoder(Vocoding(**vocoding), card.audio, torch.device("cpu"), check_vocoder)
    if not vocoder.generator:
        raise InputError(f"an export needs a --vocoder, since Griffin-Lim is no network. {vocoder.advice}")
    path.with_name(f"{path.name}.json").write_text(json.dumps(_piper_config(card), indent=2))

    # Texts of several lengths, by the last speaker and the first, at two paces.
    generator, tries = np.random.default_rng(0), []
    for length, speaker, scale in [(30, len(card.speakers) - 1, 1.0), (1, 0, 1.0), (70, 0, 1.5)]:
        letters = card.letters_of("".join(generator.choice(sorted(card.heard - {" "}), length)))
        inputs = {"input": [letters], "input_lengths": [len(letters)], "scales": [0.0, scale, 0.0]}
        inputs |= {"sid": [speaker]} if card.speakers[1:] else {}
        with torch.no_grad():
            (said,) = model.speak(collate([(letters, speaker, np.zeros((0, 1), "f4"))]), pace=1 / scale)
        tries.append(({name: torch.tensor(value) for name, value in inputs.items()}, vocoder(said.mel)))

    example, graph = tries[0][0], _Graph(model, vocoder.generator, vocoder.scale).eval()
    shapes = ({1: "letters"}, *[None] * (len(example) - 1))
    with exported(graph, tuple(example.values()), list(example), "output", shapes, path) as session:
        found = [
            session.run(None, {name: value.numpy() for name, value in given.items()})[0] for given, _ in tries
        ]
    for samples, (_, sound) in zip(found, tries, strict=True):
        expected = np.pad(sound, (0, graph.pause))
        # Not the largest error, since a pitch may round to its other side in a frame or two.
        if (
            samples.size != expected.size
            or (~(abs(samples.ravel() - expected) < 1e-3)).sum() > len(sound) / 10
        ):
            raise RunFailed("the export's sound differs from the run's, so nothing is written")
    log.info("in %d texts, ONNX Runtime's sound is the run's", len(tries))


def _piper_config(card: Card) -> dict[str, Any]:
    if composed := [sign for sign in card.alphabet if not unicodedata.is_normalized("NFD", sign)]:
        raise InputError(
            f"Piper would split {composed[0]!r} into a letter and a mark. Train with --text phonemes."
        )
    ids = {sign: [number] for number, sign in enumerate(card.alphabet, FIRST_LETTER)}
    ids |= {sign: ids.get(said, []) for sign, said in card.stand_ins.items()}
    letters = [] if card.spelling.is_phonetic else list(ids)
    capitals = {sign.upper(): ids[sign] for sign in letters if len(sign.upper()) == 1}
    ids.setdefault("\u02b2", [])  # Piper's espeak-ng writes this glide between vowels, unlike older ones.
    return {
        "audio": {"sample_rate": card.audio.sample_rate},
        "espeak": {"voice": voice_of(card.language) if card.text == "phonemes" else card.language},
        "phoneme_type": "espeak" if card.text == "phonemes" else "text",
        # Piper's marks for the start, between symbols and for the end. Our models have only the last.
        "phoneme_id_map": capitals | ids | {"^": [], "_": [], "$": [END]},
        "num_symbols": len(card.symbols),
        "num_speakers": len(card.speakers),
        "speaker_id_map": {name: number for number, name in enumerate(card.speakers) if name},
        "inference": {"noise_scale": 0.0, "length_scale": 1.0, "noise_w": 0.0},
        "hop_length": card.audio.hop,
    }
