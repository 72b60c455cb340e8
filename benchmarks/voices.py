"""Makes the corpora behind the speech figures: `python -m benchmarks.voices CORPUS SOURCE OUT`.

synthetic  SOURCE holds NVIDIA's three lists of LJSpeech. Their transcripts of 30 to 90 characters are spoken
           by PyPI's piper-tts, in its voice en_US-ljspeech-medium.
prompts    SOURCE is /usr/share, with Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-g722.
           PyPI's av decodes the recordings. reading.wav has all but the test's, joined into one.
"""

import gzip
import json
import re
import sys
import wave
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

_PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_G722_RATE, _PAUSE_SECONDS = 16_000, 0.6


def published_voice() -> Path:
    voice, _ = (hf_hub_download("rhasspy/piper-voices", _PIPER_VOICE + end) for end in ("", ".json"))
    return Path(voice)


def piper_on_one_core(voice: Path) -> Any:
    """The program `piper` has no flag for its threads."""
    import onnxruntime
    import piper

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    config = piper.PiperConfig.from_dict(json.loads(Path(f"{voice}.json").read_bytes()))
    return piper.PiperVoice(onnxruntime.InferenceSession(voice, options), config)


def write_synthetic(lists: Path, folder: Path) -> None:
    voice = piper_on_one_core(published_voice())
    for split, most in {"val": None, "test": 60, "train": 1800}.items():
        lines = next(lists.rglob(f"*_{split}_*")).read_text().splitlines()
        texts = [text for _, text in (line.split("|") for line in lines) if 30 <= len(text) <= 90][:most]
        (folder / split).mkdir()
        for number, text in enumerate(texts):
            with wave.open(str(folder / f"{split}/{number}.wav"), "wb") as file:
                voice.synthesize_wav(text, file)
        listed = [f"{split}/{number}.wav|{text}\n" for number, text in enumerate(texts)]
        (folder / f"{split}.txt").write_text("".join(listed))


def write_prompts(share: Path, folder: Path) -> None:
    import av

    script = gzip.decompress((share / "doc/asterisk-core-sounds-en/core-sounds-en.txt.gz").read_bytes())
    lines: dict[str, list[str]] = {"test": [], "val": [], "train": []}
    sentences, reading = 0, []
    for name, text in re.findall(r"^([\w/-]+): (.+)$", script.decode(), re.MULTILINE):
        source = share / f"asterisk/sounds/en_US_f_Allison/{name}.g722"
        # Brackets describe tones, or show the sign whose name is spoken.
        text = re.sub(r"\[.*?\]|\(.*?\)|<.*?>", "", text).strip()
        if not text or not source.exists():
            continue
        file = f"{name.replace('/', '-')}.wav"
        with av.open(source, format="g722") as coded:
            samples = np.concatenate([frame.to_ndarray()[0] for frame in coded.decode(audio=0)])
        soundfile.write(folder / file, samples, _G722_RATE)
        # Whisper is a poor judge of single words, so only sentences are held out.
        is_sentence = 5 <= len(text.split()) <= 20
        sentences += is_sentence
        split = {0: "test", 4: "test", 2: "val"}.get(sentences % 8, "train") if is_sentence else "train"
        lines[split].append(f"{file}|{text}\n")
        if split != "test":
            reading.append(np.pad(samples, (0, round(_PAUSE_SECONDS * _G722_RATE))))
    for split, listed in lines.items():
        (folder / f"{split}.txt").write_text("".join(listed))
    soundfile.write(folder / "reading.wav", np.concatenate(reading), _G722_RATE)


if __name__ == "__main__":
    write = {"synthetic": write_synthetic, "prompts": write_prompts}[sys.argv[1]]
    source, out = (Path(argument).absolute() for argument in sys.argv[2:])
    out.mkdir(parents=True)
    write(source, out)
