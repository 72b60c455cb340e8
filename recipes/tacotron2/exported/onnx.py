"""Speaks a sentence, with only onnxruntime and NumPy. A voice of phonemes also needs espeak-ng.

```sh
python predict.py "Good morning." morning.wav [SPEAKER] [--pace 1.2]
```

Write out money, dates and units, and for a voice of letters all numbers. Piper plays `model.onnx` too.
"""

import argparse
import json
import re
import subprocess
import sys
import unicodedata
import wave
from pathlib import Path

import numpy as np
import onnxruntime

MODEL = Path(__file__).with_name("model.onnx")


def phonemes(words: str, language: str) -> str:
    command = ["espeak-ng", "-q", "--ipa", "-b", "1", "-v", language, "--stdin"]
    ipa = subprocess.check_output(command, input=f"{words}\n", encoding="utf-8")
    return ". ".join(" ".join(line.split()) for line in re.sub(r"\([\w-]+\)", "", ipa).splitlines() if line)


def speak(text: str, output: str, speaker: str = "", pace: float = 1.0) -> None:
    if not 0.25 <= pace <= 4:
        sys.exit("the pace must lie between 0.25 and 4")
    config = json.loads(MODEL.with_suffix(".onnx.json").read_bytes())
    ids, speakers = config["phoneme_id_map"], config["speaker_id_map"]
    if config["phoneme_type"] == "espeak":  # espeak-ng would drop the punctuation.
        parts = re.split(r"""([!?;,:]|\.(?=["')\s]*$))["')]*(?!\S)""", text)
        clauses = [each for each in zip(parts[::2], [*parts[1::2], ""], strict=True) if each[0].strip()]
        text = " ".join(phonemes(words + mark, config["espeak"]["voice"]) + mark for words, mark in clauses)
    symbols = unicodedata.normalize("NFD", " ".join(text.split()))
    if unknown := [sign for sign in symbols if sign.isalnum() and sign not in ids]:
        sys.exit(f"the voice can't say {unknown[0]!r} in {symbols!r}")
    letters = [number for sign in symbols if sign != "$" for number in ids.get(sign, [])] + ids["$"]
    inputs = {"input": [letters], "input_lengths": [len(letters)], "scales": np.array([0, 1 / pace, 0], "f4")}
    if config["num_speakers"] > 1:
        inputs["sid"] = [speakers[speaker] if speaker in speakers else sys.exit(f"name one of {[*speakers]}")]
    samples = onnxruntime.InferenceSession(MODEL).run(None, inputs)[0]
    with wave.open(output, "wb") as file:
        file.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("text")
    parser.add_argument("output")
    parser.add_argument("speaker", nargs="?", default="")
    parser.add_argument("--pace", type=float, default=1.0)
    speak(**vars(parser.parse_args()))
