"""Recordings in which each letter is a tone, and a Tacotron small enough for a test."""

import numpy as np
import soundfile

SMALL = ["--preset", "laptop", "--sample-rate", 8000, "--fft", 256, "--hop", 128, "--bands", 16]
SMALL += ["--highest-hz", 4000, "--encoder-width", 16, "--attention-width", 16, "--location-filters", 4]
SMALL += ["--prenet-width", 16, "--decoder-width", 32, "--postnet-width", 8, "--frames-per-step", 2]


def tones(text, rate=8000):
    time = np.arange(int(0.064 * rate)) / rate
    notes = [np.sin(2 * np.pi * (300 + 450 * (ord(letter) % 6)) * time) for letter in text]
    return 0.3 * np.concatenate([note * np.hanning(len(time)) ** 0.25 for note in notes])


def write_voices(folder, count=24, speakers=(), letters="abcde"):
    """As LJSpeech, or with speakers as a list of paths. The second speaker is ten times quieter."""
    (folder / "wavs").mkdir(parents=True)
    generator, lines = np.random.default_rng(0), []
    for number in range(count):
        text = "".join(generator.permutation([*letters])[: generator.integers(2, 6)])
        voice = number % max(1, len(speakers))
        soundfile.write(folder / f"wavs/{number}.wav", tones(text) / 10**voice, 8000)
        lines.append(
            f"wavs/{number}.wav|{text}|{speakers[voice]}\n" if speakers else f"{number}|{text}|{text}\n"
        )
    (folder / ("train.txt" if speakers else "metadata.csv")).write_text("".join(lines), encoding="utf-8")
    return folder
