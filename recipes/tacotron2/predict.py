"""`samestep eval` and `samestep predict`: a saved voice on other recordings, or on new text."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from common.files.atomic import write_json_lines, writing
from common.files.lines import read_lines
from common.runtime.errors import InputError
from common.training import predict_rows, report_scores
from common.world import World
from recipes.tacotron2.audio import Floats, as_wav
from recipes.tacotron2.card import normalised
from recipes.tacotron2.config import EvalConfig, PredictConfig
from recipes.tacotron2.data import Speech, collate, load_clips
from recipes.tacotron2.formats.lists import find_lists, read_list
from recipes.tacotron2.model import Tacotron2, Utterance
from recipes.tacotron2.scoring import score
from recipes.tacotron2.vocoder import griffin_lim, hifi_gan

log = logging.getLogger(__name__)

_LISTING = "speech.jsonl"


def evaluate(folder: Path, config: EvalConfig, world: World) -> None:
    """Scores the voice saved in `folder` on a list of recordings, or on a folder's validation list."""
    model = Tacotron2.load(folder).to(world.device)
    train_list, val_list = find_lists(config.data)
    recordings = read_list(val_list or train_list or config.data, config.encoding)
    speech = Speech(*load_clips(recordings, model.card.audio, model.card.text, config.cache_dir), model.card)
    scores = score(model, speech, config, world)
    world.on_main(lambda: report_scores({"eval": scores}, config.out))


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Synthesises a WAV file for each line of `text` or `text|speaker`."""
    model = Tacotron2.load(folder).to(world.device)
    card, output = model.card, config.output
    if output.is_file() or output.suffix.lower() == ".wav" or any(output.glob("[!.]*")):
        raise InputError(f"--output takes a new or empty folder, for a WAV file a line, and {output} is none")
    numbered = enumerate(read_lines(config.input, config.encoding), 1)
    lines = {number: line for number, line in numbered if line.strip()}
    if not lines:
        raise InputError(f"{config.input} has no text")
    places = [f"{config.input}, line {number}" for number in lines]
    texts, _, names = zip(*(line.partition("|") for line in lines.values()), strict=True)
    letters = card.encode([normalised(text, card.text) for text in texts], places)
    speakers = [
        card.speaker_number(name.strip() or config.speaker, at)
        for name, at in zip(names, places, strict=True)
    ]
    vocode: Callable[[Floats], Floats] = partial(griffin_lim, audio=card.audio)
    if config.vocoder:
        vocode = hifi_gan(config.vocoder, config.vocoder_log, card.audio, world.device)

    # Rows in the training set's form, so that the same collate function pads them.
    no_mel = np.zeros((0, card.audio.bands), np.float32)
    rows = [(row, speaker, no_mel) for row, speaker in zip(letters, speakers, strict=True)]
    speak = partial(Tacotron2.speak, max_seconds=config.max_seconds)
    spoken = predict_rows(model, speak, rows, config, world, collate=collate, lengths=list(map(len, letters)))

    def write(number: int, text: str, utterance: Utterance) -> dict[str, object]:
        path = output / f"{number:04d}.wav"
        seconds = len(utterance.mel) / card.audio.frames_per_second
        path.write_bytes(as_wav(vocode(utterance.mel), card.audio.sample_rate))
        if config.mels:
            np.save(path.with_suffix(".npy"), utterance.mel.T)
        if not utterance.stopped:
            log.warning(
                "line %d did not stop by itself, and is cut at %.1f s. See --max-seconds.", number, seconds
            )
        return {
            "line": number,
            "text": text,
            "prediction": path.name,
            "seconds": seconds,
            "stopped": utterance.stopped,
        }

    def write_all() -> None:
        with writing(output):
            output.mkdir(parents=True, exist_ok=True)
            write_json_lines(output / _LISTING, list(map(write, lines, texts, spoken)))

    world.on_main(write_all)
    log.info("wrote %d WAV files to %s", len(spoken), output)
