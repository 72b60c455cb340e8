"""`samestep transcribe` makes a corpus of long recordings, and `samestep proofread` checks a corpus."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import chain
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import soundfile

from common.files import account, check_new_folder
from common.files.results import table_line
from common.formats.speech import ListReading, Recording, find_corpus, read_recordings
from common.runtime import InputError, counted, suggest
from common.runtime.atomic import filled_whole, write_text
from common.speech import Listening
from common.speech.audio import Floats, as_wav, read_sound
from common.speech.judge import words_of
from common.speech.pauses import cut_file, cut_samples
from common.speech.text import ARPABET
from common.speech.whisper import LONGEST_SECONDS, RATE, Whisper, Word, fastest_dtype, text_of
from common.world import choose_device

log = logging.getLogger(__name__)

LIST = "metadata.tsv"
SURE = 0.6
"""Whisper is sure of a word to which it gives this probability."""
_BATCH, _USUAL_PEAK = 8, 0.7
_README = """\
The texts in {list} are a model's: {whisper} heard them in these clips, and no person has checked them.

Listen to the clips that have a `doubt`, and correct their `text` or delete their rows. `at` is where a clip
starts in its recording. Only `path` and `text` are trained on.
"""


class _Part(NamedTuple):
    """Some sound that is short enough for Whisper."""

    path: Path
    offset: float
    seconds: float

    def samples(self, rate: int = RATE) -> Floats:
        try:
            return read_sound(self.path, rate, self.offset, self.seconds)
        except InputError as fault:
            raise InputError(f"{self} {fault}") from None

    def __str__(self) -> str:
        minutes, seconds = divmod(int(self.offset), 60)
        return f"{self.path.name} {minutes}:{seconds:02d}"


def transcribe(recordings: Sequence[Path], out: Path, max_seconds: float, options: Listening) -> None:
    """Writes the clips and their list into `out`, whole or not at all."""
    if (out / LIST).exists():
        raise InputError(
            f"{out / LIST} exists, and may hold your corrections. Choose another --out, or check its texts"
            f" with `samestep proofread {shlex.quote(str(out))}`."
        )
    check_new_folder(out)
    for path in recordings:
        if not path.is_file():
            hint = f". For a folder's recordings, give {shlex.quote(str(path))}/*.wav" * path.is_dir()
            raise InputError(f"{path} is no file{hint}")
    spans = [(path, span) for path in recordings for span in cut_file(path, max_seconds)]
    parts = [_Part(path, span.start, span.end - span.start) for path, span in spans]
    with filled_whole(out, LIST) as folder:
        language, heard = _hear(parts, options)
        paces = [len(text_of(words)) / part.seconds for part, words in zip(parts, heard, strict=True)]
        usual_pace, rows = median([*filter(None, paces)] or [1]), list[list[str]]()
        gains = {path: _gain([part for part in parts if part.path == path]) for path in recordings}
        (folder / "wavs").mkdir()
        with account.LeftOut("the clips") as left_out:
            for part, (_, span), words, pace in zip(parts, spans, heard, paces, strict=True):
                if not any(map(str.isalnum, text_of(words))):
                    left_out.add("Whisper hears no word", str(part), unit="clip", warn=True)
                    continue
                name, rate = f"wavs/{len(rows) + 1:04d}.wav", soundfile.info(part.path).samplerate
                (folder / name).write_bytes(as_wav(gains[part.path] * part.samples(rate), rate))
                doubts = _doubts(words, pace / usual_pace, span.is_broken)
                # A dash marks a turn in subtitles, and would start a formula in a spreadsheet.
                rows.append([name, text_of(words).removeprefix("- "), "; ".join(doubts), str(part)])
        if not rows:
            raise InputError(f"Whisper hears no word in {recordings[0]}")
        lines = (table_line(row, "\t") for row in [["path", "text", "doubt", "at"], *rows])
        # Without a byte order mark, Excel would take the file for a code page's.
        write_text(folder / LIST, "\ufeff" + "".join(lines))
        write_text(folder / "README.md", _README.format(list=LIST, whisper=options.whisper))
    minutes, marked = sum(part.seconds for part in parts) / 60, sum(bool(row[2]) for row in rows)
    log.info("wrote %s of %.1f minutes, with Whisper's texts", account.amount(len(rows), "clip"), minutes)
    if marked:
        log.info("%d have a doubt: listen to those, and correct or delete them in %s", marked, out / LIST)
    spoken = options.language or language
    flags = f"--data {shlex.quote(str(out))}" + f" --language {shlex.quote(spoken)}" * (spoken != "en")
    log.info("then: samestep train tacotron2 --preset quick %s", flags)


def _gain(parts: Sequence[_Part]) -> float:
    """Brings a recording to the level of the others, since a voice would learn the difference as noise."""
    rate = soundfile.info(parts[0].path).samplerate
    return _USUAL_PEAK / median(float(np.abs(part.samples(rate)).max()) for part in parts)


def _doubts(words: list[Word], pace: float, is_broken: bool) -> Iterator[str]:
    """`pace` is the clip's letters a second, as a multiple of the usual."""
    if unsure := [word.text.strip(' ,.;:!?"') for word in words if word.sureness < SURE]:
        yield f"unsure of: {' '.join(dict.fromkeys(unsure))}"
    # Whisper is sure of itself where it skips a phrase, or repeats one.
    if not 0.5 < pace < 2:
        yield f"{'few' if pace < 1 else 'many'} words for its length"
    if is_broken:
        yield "cut without a pause"


def proofread(data: Path, reading: ListReading, options: Listening, cache: Path | None = None) -> list[str]:
    """A line for each recording of a corpus whose text is not what Whisper hears."""
    splits = find_corpus(data, reading)
    sets = [*splits.train.values(), *splits.val.values(), *splits.test.values()] or [splits.only("train")]
    recordings = chain.from_iterable(read_recordings(paths, reading, cache) for paths in sets)
    found, parts = list[str](), dict[Recording, list[_Part]]()
    with account.LeftOut(data.name) as left_out:
        for each in counted(recordings, "reading the recordings", unit="files"):
            try:
                if ARPABET.search(each.text):
                    left_out.add("Whisper can't check phonemes", each.name)
                else:
                    parts[each] = _parts_of(each)
            except InputError as fault:
                found.append(f"{each.place}: {each.name} {fault}")
    language, heard = _hear(list(chain(*parts.values())), options) if parts else ("", [])
    in_turn = iter(heard)
    for each, its_parts in parts.items():
        words = [word for _ in its_parts for word in next(in_turn)]
        if differences := mismatches(words, each.text, language):
            found.append(f"{each.place}: {each.name} has {'; '.join(differences)}")
    log.info("recordings that Whisper has heard: %d. Named: %d.", len(parts), len(found))
    return found


def _parts_of(recording: Recording) -> list[_Part]:
    path, offset = Path(recording.path), recording.offset
    samples = read_sound(path, RATE, offset, recording.seconds)
    if (seconds := len(samples) / RATE) <= LONGEST_SECONDS:
        return [_Part(path, offset, seconds)]
    spans = cut_samples(samples, RATE, LONGEST_SECONDS)
    return [_Part(path, offset + span.start, span.end - span.start) for span in spans]


def mismatches(heard: Sequence[Word], text: str, language: str) -> list[str]:
    """Where a text differs from the heard words, unless Whisper is unsure there and the difference small."""
    ours, theirs = words_of(text, language), words_of(text_of(heard), language)
    unsure = {part for word in heard if word.sureness < SURE for part in words_of(word.text, language)}
    found = []
    for _, start, end, first, last in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        written, said = ours[start:end], theirs[first:last]
        # Spaces can't be heard, as in "voice mail".
        if "".join(written) != "".join(said) and (unsure.isdisjoint(said) or len(written) > 2):
            quoted = [f'"{" ".join(words)}"' if words else "nothing" for words in (written, said)]
            found.append(" where Whisper hears ".join(quoted))
    return found


def _hear(parts: Sequence[_Part], options: Listening) -> tuple[str, list[list[Word]]]:
    """The language, and each part's words."""
    device = choose_device(options.device)
    whisper = Whisper(options.whisper, "--whisper", device, fastest_dtype(device))
    # A batch waits for its longest text, so it has parts of about one length.
    order = sorted(range(len(parts)), key=lambda number: -parts[number].seconds)
    known, language = (
        [*whisper.languages.values()] or ["en"],
        (options.language or "").lower().partition("-")[0],
    )
    if not language:
        language = whisper.language_of([parts[number].samples() for number in order[:3]])
        log.info("Whisper hears the language %r. If that is wrong, give --language.", language)
    elif language not in known:
        raise InputError(f"--language: {options.whisper} has no {language!r}. {suggest(language, known)}")

    def in_order() -> Iterator[tuple[int, list[Word]]]:
        for batch in (order[first : first + _BATCH] for first in range(0, len(order), _BATCH)):
            yield from zip(
                batch, whisper.hear([parts[each].samples() for each in batch], language), strict=True
            )

    return language, [words for _, words in sorted(counted(in_order(), "listening", len(parts), "clips"))]
