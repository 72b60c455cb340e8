"""Makes the two corpora behind the speech figures: `python -m benchmarks.voices ../shared/data/tts OUT`.

OUT/digits lists the spoken digits, with each digit's takes 0 and 1 for testing and 2 and 3 for validation.
OUT/espeak has the LJSpeech transcripts of up to 80 characters, spoken by espeak-ng, in NVIDIA's split.
"""

import subprocess
import sys
from pathlib import Path


def write_digits(recordings: Path, folder: Path) -> None:
    lines: dict[str, list[str]] = {"test": [], "val": [], "train": []}
    for take in range(50):
        split = "test" if take < 2 else "val" if take < 4 else "train"
        lines[split] += [f"{recordings / f'{digit}_jackson_{take}.wav'}|{digit}\n" for digit in range(10)]
    folder.mkdir(parents=True)
    for split, listed in lines.items():
        (folder / f"{split}.txt").write_text("".join(listed))


def write_espeak(transcripts: Path, folder: Path) -> None:
    (folder / "wavs").mkdir(parents=True)
    for split, most in {"train": None, "val": None, "test": 30}.items():
        rows = (line.split("|") for line in next(transcripts.rglob(f"*_{split}_*")).read_text().splitlines())
        short = [(f"wavs/{Path(name).name}", text) for name, text in rows if len(text) <= 80][:most]
        for name, text in short:
            subprocess.run(["espeak-ng", "-v", "en-us", "-w", folder / name, "--", text], check=True)
        (folder / f"{split}.txt").write_text("".join(f"{name}|{text}\n" for name, text in short))


if __name__ == "__main__":
    source, out = (Path(argument).absolute() for argument in sys.argv[1:])
    write_digits(source / "fsdd-jackson/recordings", out / "digits")
    write_espeak(source / "ljspeech-transcripts", out / "espeak")
