"""VCTK: txt/p225/p225_001.txt, and its sound in wav48_silence_trimmed/, or before version 0.92 in wav48/."""

from collections.abc import Iterator
from pathlib import Path

from recipes.tacotron2.formats.recordings import Recording, from_text_files

# The second microphone has the same takes again, and failed for two speakers.
_ENDINGS = {"wav48_silence_trimmed": "_mic1.flac", "wav48": ".wav"}


def is_layout(folder: Path) -> bool:
    return (folder / "txt").is_dir() and any((folder / name).is_dir() for name in _ENDINGS)


def recordings(folder: Path, encoding: str | None) -> Iterator[Recording]:
    sounds = next(name for name in _ENDINGS if (folder / name).is_dir())
    files = (
        (text, folder / sounds / text.parent.name / f"{text.stem}{_ENDINGS[sounds]}", text.parent.name)
        for text in sorted(folder.glob("txt/[!.]*/[!.]*.txt"))
    )
    return from_text_files(files, folder, encoding)
