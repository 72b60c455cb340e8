"""LibriTTS and LibriTTS-R: SUBSET/SPEAKER/CHAPTER/NAME.wav, with the text in NAME.normalized.txt."""

from collections.abc import Iterator
from pathlib import Path

from recipes.tacotron2.formats.recordings import Recording, from_text_files

_ENDING = ".normalized.txt"


def is_layout(folder: Path) -> bool:
    """Of the whole corpus, or of a subset, a speaker or a chapter."""
    return any(next(folder.glob(f"{'*/' * depth}[!.]*{_ENDING}"), None) for depth in range(4))


def recordings(folder: Path, encoding: str | None) -> Iterator[Recording]:
    """Beside train-* subsets, those for testing stay out. Their speakers are other ones."""
    subsets = sorted(path for path in folder.glob("train-*") if path.is_dir()) or [folder]
    texts = (text for subset in subsets for text in sorted(subset.rglob(f"[!.]*{_ENDING}")))
    # A name begins with the speaker's number.
    files = (
        (text, text.with_name(text.name.replace(_ENDING, ".wav")), text.name.partition("_")[0])
        for text in texts
    )
    return from_text_files(files, folder, encoding)
