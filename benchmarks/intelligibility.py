"""Judges voices: `python -m benchmarks.intelligibility LIST VOICE... [--vocoder FILE]`.

LIST has lines of `path|text` that no voice has trained on. A VOICE is a run, which speaks as in `predict`;
an .onnx file, or `published` for Piper's own LJSpeech voice, which Piper speaks; or `recorded` for the list's
own sound. whisper-base counts word errors, and Distill-MOS estimates naturalness from 1 to 5, which needs
`pip install distillmos`. Speeds are from text to sound on one core, without loading.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import soxr
import torch

from benchmarks.voices import piper_on_one_core, published_voice
from common.formats.speech import ListReading, read_recordings
from common.serving import load
from common.speech import Audio, Vocoding
from common.speech.audio import Floats, read_sound
from common.speech.judge import Judge
from common.speech.text import Spelling
from common.speech.vocoder import Vocoder

_CPU, _RATE = torch.device("cpu"), 16_000


def timed(speak: Callable[[str], Floats], texts: list[str], rate: int) -> list[Floats]:
    """One text at a time, as a server would. The time includes espeak-ng's."""
    speak(texts[0])
    began, sounds = sum(os.times()[:4]), list(map(speak, texts))
    print(f"  {sum(map(len, sounds)) / rate / (sum(os.times()[:4]) - began):.1f} times real time")
    return [soxr.resample(sound, rate, _RATE) for sound in sounds]


def by_run(run: Path, texts: list[str], vocoder: str | None) -> list[Floats]:
    speak = load(run, vocoder=vocoder, device="cpu")
    return timed(lambda text: speak([text])[0]["prediction"], texts, speak(texts[:1])[0]["sample_rate"])


def by_piper(voice: Path, texts: list[str]) -> list[Floats]:
    """The speed is of Piper's library, and the sound that of its program."""
    piper = piper_on_one_core(voice)

    def speak(text: str) -> Floats:
        return np.concatenate([sentence.audio_float_array for sentence in piper.synthesize(text)])

    timed(speak, texts, piper.config.sample_rate)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "piper", "--model", str(voice), "--output-dir", folder]
        said = subprocess.run(command, input="\n".join(texts), text=True, check=True, capture_output=True)
        print(*{line + "\n" for line in said.stderr.splitlines() if "WARNING" in line}, end="")
        # Piper names each file by the clock.
        return [read_sound(file, _RATE) for file in sorted(Path(folder).iterdir(), key=lambda f: int(f.stem))]


@torch.no_grad()
def main() -> None:
    import distillmos

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", type=Path)
    parser.add_argument("voices", nargs="+")
    parser.add_argument("--vocoder")
    given = parser.parse_args()

    torch.set_num_threads(1)
    recordings = list(read_recordings([given.list], ListReading(), None))
    texts = [each.text for each in recordings]
    judge = Judge(
        "openai/whisper-base", Spelling("english"), Vocoder(Vocoding(), Audio(sample_rate=_RATE), _CPU), _CPU
    )
    listener = distillmos.ConvTransformerSQAModel().eval()
    for voice in given.voices:
        print(voice)
        if voice == "recorded":
            sounds = [read_sound(Path(each.path), _RATE) for each in recordings]
        elif voice == "published" or voice.endswith(".onnx"):
            sounds = by_piper(published_voice() if voice == "published" else Path(voice), texts)
        else:
            sounds = by_run(Path(voice), texts, given.vocoder)
        heard = list(map(judge.hear, sounds))
        counts = [judge.errors(*pair) for pair in zip(heard, texts, strict=True)]
        errors, words = (sum(each[name] for each in counts) for name in ("errors", "words"))
        opinion = fmean(float(listener(torch.tensor(sound)[None])) for sound in sounds)
        print(f"  {errors / words:.1%} word errors ({errors} of {words}), naturalness {opinion:.2f}")
        for _, text, said in sorted(zip((-each["errors"] for each in counts), heard, texts, strict=True))[:5]:
            print(f"  heard {text!r} for {said!r}", flush=True)


if __name__ == "__main__":
    main()
