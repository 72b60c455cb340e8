"""Judges a voice by what Whisper hears: `python -m benchmarks.intelligibility RUN LIST [WHISPER]`.

LIST names recordings that the run has not trained on. Whisper transcribes them as recorded, as recorded and
passed through the same mels and Griffin-Lim, and as the run speaks their texts.
"""

import re
import sys
from pathlib import Path

import soxr
import torch
import transformers

from common.data import seed_generators
from common.runtime.runs import model_folder
from recipes.tacotron2.audio import Floats, read_sound
from recipes.tacotron2.card import normalised
from recipes.tacotron2.data import Speech, collate, load_clips
from recipes.tacotron2.formats.lists import Recording, read_list
from recipes.tacotron2.model import Tacotron2
from recipes.tacotron2.vocoder import griffin_lim


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", normalised(text, "english").replace("'", ""))


def edits(heard: list[str], said: list[str]) -> int:
    row = list(range(len(said) + 1))
    for done, word in enumerate(heard, 1):
        above, row = row, [done]
        for place, wanted in enumerate(said):
            row.append(min(above[place] + (word != wanted), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def transcribed(sounds: list[Floats], rate: int) -> list[str]:
    heard = []
    for first in range(0, len(sounds), 10):
        some = [soxr.resample(sound, rate, 16_000) for sound in sounds[first : first + 10]]
        features = processor(some, sampling_rate=16_000, return_tensors="pt").input_features
        ids = whisper.generate(features, language="en", max_new_tokens=10 + 2 * most_words)
        heard += processor.batch_decode(ids, skip_special_tokens=True)
    return heard


@torch.no_grad()
def voices_of(run: Path, recordings: list[Recording]) -> tuple[dict[str, list[Floats]], int]:
    """Three sounds for each recording, and their sample rate."""
    model = Tacotron2.load(model_folder(run)).eval()
    audio = model.card.audio
    speech = Speech(*load_clips(recordings, audio, model.card.text, None), model.card)
    rows = [speech[row] for row in range(len(speech))]
    seed_generators(0)
    spoken = model.speak(collate(rows))
    print(f"{sum(utterance.stopped for utterance in spoken)} of {len(rows)} utterances stop by themselves")
    return {
        "recorded": [read_sound(recording.path, audio.sample_rate) for recording in recordings],
        "recorded, through Griffin-Lim": [griffin_lim(mel, audio) for _, _, mel in rows],
        "spoken by the run": [griffin_lim(utterance.mel, audio) for utterance in spoken],
    }, audio.sample_rate


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    name = sys.argv[3] if len(sys.argv) > 3 else "openai/whisper-base"
    processor = transformers.WhisperProcessor.from_pretrained(name)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    recordings = read_list(Path(sys.argv[2]))
    said = [words(recording.text) for recording in recordings]
    most_words = max(map(len, said))
    voices, rate = voices_of(Path(sys.argv[1]), recordings)
    for title, sounds in voices.items():
        heard = transcribed(sounds, rate)
        errors = [edits(words(text), wanted) for text, wanted in zip(heard, said, strict=True)]
        print(f"{title}: {sum(errors) / sum(map(len, said)):.1%} word errors, {errors.count(0)} texts right")
        print("  ", heard[:10])
