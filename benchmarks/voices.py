"""Makes the corpora behind the speech figures: `python -m benchmarks.voices CORPUS SOURCE OUT`.

synthetic  SOURCE holds NVIDIA's three lists of LJSpeech. Their transcripts of 30 to 90 characters are spoken
           by the program `piper`, from PyPI's piper-tts, in its voice en_US-ljspeech-medium.
prompts    SOURCE is /usr/share, with Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-g722.
           ffmpeg decodes the recordings.
"""

import gzip
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

_PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def write_synthetic(lists: Path, folder: Path) -> None:
    voice, _ = (hf_hub_download("rhasspy/piper-voices", _PIPER_VOICE + end) for end in ("", ".json"))
    for split, most in {"val": None, "test": 60, "train": 1800}.items():
        lines = next(lists.rglob(f"*_{split}_*")).read_text().splitlines()
        texts = [text for _, text in (line.split("|") for line in lines) if 30 <= len(text) <= 90][:most]
        command = ["piper", "--model", voice, "--output-dir", str(folder / split)]
        subprocess.run(command, input="\n".join(texts), text=True, check=True, capture_output=True)
        # Piper names each file by the clock.
        files = sorted((folder / split).iterdir(), key=lambda file: int(file.stem))
        listed = [f"{split}/{file.name}|{text}\n" for file, text in zip(files, texts, strict=True)]
        (folder / f"{split}.txt").write_text("".join(listed))


def write_prompts(share: Path, folder: Path) -> None:
    script = gzip.decompress((share / "doc/asterisk-core-sounds-en/core-sounds-en.txt.gz").read_bytes())
    lines: dict[str, list[str]] = {"test": [], "val": [], "train": []}
    sentences = 0
    for name, text in re.findall(r"^([\w/-]+): (.+)$", script.decode(), re.MULTILINE):
        source = share / f"asterisk/sounds/en_US_f_Allison/{name}.g722"
        # Brackets describe tones, or show the sign whose name is spoken.
        text = re.sub(r"\[.*?\]|\(.*?\)|<.*?>", "", text).strip()
        if not text or not source.exists():
            continue
        file = f"{name.replace('/', '-')}.wav"
        subprocess.run(["ffmpeg", "-v", "error", "-i", source, folder / file], check=True)
        # Whisper is a poor judge of single words, so only sentences are held out.
        is_sentence = 5 <= len(text.split()) <= 20
        sentences += is_sentence
        split = {0: "test", 4: "test", 2: "val"}.get(sentences % 8, "train") if is_sentence else "train"
        lines[split].append(f"{file}|{text}\n")
    for split, listed in lines.items():
        (folder / f"{split}.txt").write_text("".join(listed))


if __name__ == "__main__":
    write = {"synthetic": write_synthetic, "prompts": write_prompts}[sys.argv[1]]
    source, out = (Path(argument).absolute() for argument in sys.argv[2:])
    out.mkdir(parents=True)
    write(source, out)
