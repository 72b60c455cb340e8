"""Corpora without a table: Kaldi, transcripts beside their sounds, LibriSpeech, LibriTTS and VCTK."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from common import files
from common.files import account, read_lines, split_in
from common.formats.speech.rows import ENDINGS, ListReading, Recording, seconds_in
from common.runtime import InputError

_TRANSCRIPTS = (".txt", ".lab")

# The commands in a wav.scp that only decode a file, which libsndfile does as well. None is ever run.
_DECODER = r"\S*(?:flac(?: -[cds]+)+|sph2pipe -f wav(?: -p)?|sox) (\S+)(?: -t wav(?: -[rbc] \d+)* -)? ?\|"


def from_kaldi(folder: Path, options: ListReading) -> Iterator[Recording]:
    """Each line of `text` is an utterance: a recording of wav.scp, or with `segments` a part of one."""
    sounds, parts, speakers = (_Lookup(folder / name, options) for name in ("wav.scp", "segments", "utt2spk"))
    for place, name, text in _keyed_lines(folder / "text", options):
        whole, *times = parts.take(name, place).split() if parts.exists else [name, "0", "-1"]
        start, end = times if len(times) == 2 else ("", "")
        written = " ".join(sounds.take(whole, place, again=parts.exists).split())
        written = decoded[1] if (decoded := re.fullmatch(_DECODER, written)) else written
        if written.endswith("|"):
            raise InputError(f"{place}: wav.scp has a command, and none is run. Give a file for: {written}")
        part = seconds_in(start), None if end == "-1" else seconds_in(end) - seconds_in(start)
        yield Recording(place, written, text, speakers.take(name, place) if speakers.exists else "", *part)


class _Lookup:
    """One of Kaldi's files. They are sorted alike, so little is ever read ahead."""

    def __init__(self, path: Path, options: ListReading) -> None:
        self.exists, self._name = path.exists(), path.name
        self._lines, self._ahead = _keyed_lines(path, options), dict[str, str]()

    def take(self, key: str, place: str, again: bool = False) -> str:
        while key not in self._ahead and (line := next(self._lines, None)):
            self._ahead[line[1]] = line[2]
        if not self._ahead.get(key):
            raise InputError(f"{place}: {self._name} has nothing for {key!r}")
        return self._ahead[key] if again else self._ahead.pop(key)


def _keyed_lines(path: Path, options: ListReading) -> Iterator[tuple[str, str, str]]:
    """Each line's place, its first word and the rest."""
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if cells := line.split(maxsplit=1):
            yield f"{path}, line {number}", cells[0], "".join(cells[1:]).strip()


def from_pairs(root: Path, options: ListReading) -> Iterator[Recording]:
    """Each transcript lies beside its sound. As for the Montreal Forced Aligner, a folder is a speaker."""
    with account.LeftOut(root.name) as left_out:
        for folder in folders_in(root):
            names = (name for name in folder.relative_to(root).parts if split_in(name) != "train")
            speaker = next(
                (name for name in names if name.lower() not in ("wav", "wavs", "clips", "audio")), ""
            )
            for path in sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in _TRANSCRIPTS):
                if not (sound := sound_beside(path)):
                    left_out.add("no recording has its name", path.name, unit="text file")
                elif path.suffix == ".lab" and path.with_suffix(".txt").exists():
                    left_out.add("a .txt file has its name", path.name, unit="text file")
                elif not options.takes(written := sound.relative_to(root).as_posix()):
                    left_out.add("by --include or --exclude", sound.name)
                else:
                    text = " ".join(files.read_text(path, options.encoding).split())
                    yield Recording(str(path), written, text, speaker, path=str(sound.absolute()))


def is_held(folder: Path) -> bool:
    return split_in(folder.name) in ("val", "test")


def folders_in(root: Path) -> Iterator[Path]:
    """A folder and those below it, but for the validation and test folders at its top."""
    seen: set[Path] = set()
    for parent, names, _ in os.walk(root, followlinks=True):
        if (folder := Path(parent)).resolve() in seen:  # Links may lead in a circle.
            names.clear()
            continue
        seen.add(folder.resolve())
        yield folder
        is_top = folder == root
        names[:] = sorted(name for name in names if name[0] != "." and not (is_top and is_held(Path(name))))


def sound_beside(path: Path) -> Path | None:
    """For a transcript, the recording of the same name."""
    if path.suffix.lower() not in _TRANSCRIPTS or path.name.startswith("."):
        return None
    sounds = (path.with_suffix(form) for ending in ENDINGS for form in (ending, ending.upper()))
    return next(filter(Path.is_file, sounds), None)


def is_published(root: Path) -> bool:
    """Whether a folder is VCTK, or one of LibriTTS or LibriSpeech."""
    texts = (f"{'*/' * depth}[!.]*.{kind}.txt" for depth in range(4) for kind in ("normalized", "trans"))
    return bool(_vctk_sounds(root)) or any(any(root.glob(pattern)) for pattern in texts)


def from_published(root: Path, options: ListReading) -> Iterator[Recording]:
    """The published sets lack a few of their files."""
    subsets, vctk = sorted(root.glob("train-*/")), _vctk_sounds(root)
    with account.LeftOut(root.name) as left_out:
        for other in sorted([*root.glob("dev-*/"), *root.glob("test-*/")]) if subsets else ():
            left_out.add("not for training, and with other speakers", other.name, unit="folder")
        for place, text, sound in _transcripts([root / "txt"] if vctk else subsets or [root], vctk, options):
            if not options.takes(written := sound.relative_to(root).as_posix()):
                left_out.add("by --include or --exclude", sound.name)
            elif text and sound.is_file():
                speaker = re.split("[-_]", sound.name)[0]
                yield Recording(place, written, text, speaker, path=str(sound.absolute()))
            else:
                left_out.add("the text is empty or has no recording", sound.name, warn=True)


def _transcripts(
    paths: list[Path], vctk: Path | None, options: ListReading
) -> Iterator[tuple[str, str, Path]]:
    for path in paths:
        if path.is_dir():
            yield from _transcripts(sorted(path.glob("[!.]*")), vctk, options)
        elif path.name.endswith(".trans.txt"):
            for place, name, text in _keyed_lines(path, options):
                yield place, text, path.with_name(f"{name}.flac")
        elif path.name.endswith(".txt" if vctk else ".normalized.txt"):
            # VCTK's second microphone has the same takes again, and failed for two speakers.
            name = path.name.partition(".")[0] + ("_mic1.flac" if vctk and vctk.name != "wav48" else ".wav")
            text = " ".join(files.read_text(path, options.encoding).split())
            yield str(path), text, vctk / path.parent.name / name if vctk else path.with_name(name)


def _vctk_sounds(root: Path) -> Path | None:
    """VCTK's folder of recordings, since version 0.92 or before."""
    found = (root / name for name in ("wav48_silence_trimmed", "wav48") if (root / name).is_dir())
    return next(found, None) if (root / "txt").is_dir() else None
