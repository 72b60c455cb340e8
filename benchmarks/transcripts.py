"""Scores `samestep transcribe` and `samestep proofread` against true English texts.

python -m benchmarks.transcripts made CORPUS LIST...
    CORPUS is what `transcribe` made of the recordings of the lists, joined in their order.
python -m benchmarks.transcripts given LIST [WHISPER]
    Has each recording heard once, and compared with its true text and with texts that have a planted fault.
"""

import random
import sys
from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path

import torch

from common.files import Field, Reading, Rows
from common.formats.speech import ListReading, read_recordings
from common.speech import Listening
from common.speech.audio import read_sound
from common.speech.judge import edits, words_of
from common.speech.transcripts import LIST, mismatches
from common.speech.whisper import RATE, Whisper, Word


def score_made(corpus: str, *lists: str) -> None:
    recordings = (each for path in lists for each in read_recordings([Path(path)], ListReading(), None))
    true = [word for each in recordings for word in words_of(each.text, "en")]
    fields = [Field("text", ["text"]), Field("doubt", ["doubt"], may_be_empty=True)]
    rows = [row.values for row in Rows([Path(corpus) / LIST], fields, Reading())]
    clips, heard = zip(
        *((at, word) for at, row in enumerate(rows) for word in words_of(row["text"], "en")), strict=True
    )
    # The clips are cut elsewhere than the recordings, so the whole texts are aligned. A stretch that
    # differs counts against the clip in which it starts.
    errors, words = Counter[int](), Counter(clips)
    for kind, start, end, first, last in SequenceMatcher(None, heard, true, autojunk=False).get_opcodes():
        if kind != "equal":
            errors[clips[min(start, len(clips) - 1)]] += edits(heard[start:end], true[first:last])
    print(f"{len(rows)} clips, {len(true)} words, {edits(heard, true) / len(true):.1%} word errors")
    for name, is_marked in {"marked": True, "unmarked": False}.items():
        some = [at for at, row in enumerate(rows) if bool(row["doubt"]) == is_marked]
        wrong, size = sum(errors[at] for at in some), sum(words[at] for at in some)
        print(
            f"{name}: {len(some)} clips, {sum(errors[at] > 0 for at in some)} of them wrong, with"
            f" {wrong / max(1, errors.total()):.0%} of all errors, in {wrong / max(1, size):.1%} of words"
        )


def score_given(listed: str, source: str = Listening.whisper) -> None:
    recordings = list(read_recordings([Path(listed)], ListReading(), None))
    whisper, heard = Whisper(source, "WHISPER", torch.device("cpu")), list[list[Word]]()
    for first in range(0, len(recordings), 8):
        heard += whisper.hear(
            [read_sound(Path(each.path), RATE) for each in recordings[first : first + 8]], "en"
        )
    texts, generator = [each.text.split() for each in recordings], random.Random(0)
    others, named = [word for text in texts for word in text], Counter[str]()
    for row, (text, words) in enumerate(zip(texts, heard, strict=True)):
        at = generator.randrange(len(text))
        other = generator.choice(
            [word for word in others if words_of(word, "en") != words_of(text[at], "en")]
        )
        planted = {
            "the true text": text,
            "the row above's": texts[row - 1],
            "the last third lost": text[: 2 * len(text) // 3],
            "a word changed": [*text[:at], other, *text[at + 1 :]],
            "a word lost": text[:at] + text[at + 1 :],
            "a word added": [*text[:at], other, *text[at:]],
        }
        named.update(
            {fault: bool(mismatches(words, " ".join(each), "en")) for fault, each in planted.items()}
        )
    for fault, count in named.items():
        print(f"{fault}: {count:d} of {len(texts)} named")


if __name__ == "__main__":
    (score_made if sys.argv[1] == "made" else score_given)(*sys.argv[2:])
