"""What the two models share: their batches, their alphabet and speakers, and how they are saved."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from common.files import ModelCard, account
from common.runtime import InputError, suggest
from common.settings import flag
from common.speech import Audio, PhonemeRule, TextMode
from common.speech.audio import FLOOR, Floats
from common.speech.text import Spelling, sentences_of
from common.training import NamedRows, read_weights, save_weights, start_from
from recipes.tacotron2.config import Layout

PAD, END, FIRST_LETTER = 0, 1, 2
# Speech has about these log-mels. The layers learn faster on values near 0 and 1.
CENTRE, SPREAD = -5.0, 2.5

PAUSE_SECONDS = 0.3
"""Between sentences."""

_FREE_TO_CHANGE = ("dropout", "trim_db", "guide")
_LETTERS, _SPEAKERS = "encoder.embedding.weight", "speakers.weight"

Row = tuple[list[int], int, Floats]
"""A text's letter ids, its speaker's id, and its recording's spectrogram."""


class Batch(NamedTuple):
    """Letter ids, speaker ids and spectrograms, padded with zeros to the longest row."""

    letters: Tensor
    speakers: Tensor
    mels: Tensor
    """Rows by frames by bands."""
    frames: Tensor
    """How many of each row's are real."""

    def sum_over_frames(self, values: Tensor) -> Tensor:
        """From rows by frames, each row's sum without its padding."""
        return (values * within(self.frames, values.shape[1])).sum(1)


def collate(rows: Sequence[Row]) -> Batch:
    """Pads rows into a batch."""
    letters, speakers, mels = zip(*rows, strict=True)
    return Batch(
        pad_sequence([torch.tensor(row, dtype=torch.long) for row in letters], batch_first=True),
        torch.tensor(speakers),
        pad_sequence([torch.tensor(row) for row in mels], batch_first=True),
        torch.tensor([len(row) for row in mels]),
    )


class Utterance(NamedTuple):
    mel: Floats
    attention: Floats
    """Steps by letters."""
    stopped: bool
    """By itself, and not at the length cap."""


@dataclass(frozen=True, kw_only=True)
class Card(ModelCard):
    """A voice's audio settings, layer sizes, alphabet and speakers."""

    file_name = "voice.json"

    audio: Audio
    layout: Layout
    text: TextMode
    language: str = "en-us"
    """For espeak-ng, if `text` is "phonemes"."""
    phoneme_rule: PhonemeRule = "pieces"
    alphabet: str
    stand_ins: dict[str, str] = field(default_factory=dict)
    """The symbols of the alphabet that no training text had, each with what is said in its place."""
    speakers: list[str]
    slowest_pace: float
    """Frames for each character, among the training recordings."""
    mel_loss: Literal["mse", "l1"]
    stop_weight: float

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.text, self.language, self.phoneme_rule)

    @property
    def heard(self) -> set[str]:
        return set(self.alphabet) - self.stand_ins.keys()

    @property
    def symbols(self) -> list[str]:
        """What each row of the embedding stands for."""
        return ["padding", "end", *self.alphabet]

    def require_form_of(self, theirs: "Card", source: object) -> None:
        """Weights mean nothing under other mels, or as another kind of symbols."""
        before, now = (asdict(card.audio) | asdict(card.layout) for card in (theirs, self))
        changed = {name: before[name] for name in now if before[name] != now[name]}
        if theirs.spelling.is_phonetic != self.spelling.is_phonetic:
            changed["text"] = theirs.text
        if needed := [f"{flag(name)} {old}" for name, old in changed.items() if name not in _FREE_TO_CHANGE]:
            raise InputError(f"{source} needs {' '.join(needed)}")

    def check_texts(self, source: str, texts: Iterable[tuple[str, str]], is_strict: bool) -> None:
        """Counts what `letters_of` leaves out of (symbols, place). If `is_strict`, that may only be marks."""
        hint = " For another script than English's, train with --text plain." * (self.text == "english")
        with account.LeftOut(source) as left_out:
            for text, place in texts:
                if not any(letter.isalnum() and letter in self._ids for letter in text):
                    raise InputError(f"{place}: {text!r} has no letter of the model's alphabet.{hint}")
                for sign in sorted(filter(str.isalpha, self.stand_ins.keys() & set(text))):
                    said = self.stand_ins[sign]
                    account.note(f"{source}: no training text has {sign!r}, so it is said as {said!r}")
                for sign in sorted(set(text) - self._ids.keys()):
                    if is_strict and sign.isalnum():
                        raise InputError(
                            f"{place}: {sign!r} in {text!r} is not in the model's alphabet.{hint}"
                            " --no-check-text leaves it out."
                        )
                    where = place.rpartition("/")[2]
                    left_out.add(
                        f"{sign!r} is not in the alphabet", where, text.count(sign), "character", True
                    )

    def letters_of(self, symbols: str) -> list[int]:
        symbols = "".join(self.stand_ins.get(sign, sign) for sign in symbols)
        known = " ".join("".join(letter if letter in self._ids else " " for letter in symbols).split())
        return [*(self._ids[letter] for letter in known if letter in self._ids), END]

    def sentence_rows(self, symbols: str, speaker: int) -> list[Row]:
        """A text is spoken sentence by sentence, in validation as in `predict`."""
        no_mel = np.zeros((0, self.audio.bands), np.float32)
        return [(self.letters_of(sentence), speaker, no_mel) for sentence in sentences_of(symbols)]

    def with_pauses(self, sentences: Sequence[Utterance]) -> list[Floats]:
        """The mels of a text's sentences, each but the last with a pause after it."""
        frames = round(PAUSE_SECONDS * self.audio.frames_per_second)
        pause = np.full((frames, self.audio.bands), np.log(FLOOR), np.float32)
        return [np.concatenate([sentence.mel, pause]) for sentence in sentences[:-1]] + [sentences[-1].mel]

    def speaker_number(self, name: str | None, place: str) -> int:
        """A speaker's row in the embedding. A model of one voice needs no name."""
        if not name and len(self.speakers) == 1:
            return 0
        if name not in self.speakers:
            problem = f"the model has no speaker {name!r}" if name else "a speaker must be named"
            choices = suggest(name or "", self.speakers) if any(self.speakers) else "It has one voice."
            raise InputError(f"{place}: {problem}. {choices}")
        return self.speakers.index(name)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {letter: number for number, letter in enumerate(self.alphabet, FIRST_LETTER)}


class Term(NamedTuple):
    """A term of the loss. Padding is in none."""

    sums: Callable[[Any, Batch], Tensor]
    """From the model's output and its batch, a sum for each row."""
    counts: Callable[[Batch], Tensor] = lambda batch: batch.frames
    """What each row counts towards the term's mean."""


class Voice(nn.Module):
    """A model from letters to a log-mel spectrogram. With phonemes, a letter is one symbol of the IPA."""

    card: Card
    speakers: nn.Embedding

    def speak(self, batch: Batch, max_seconds: float | None = None, pace: float = 1.0) -> list[Utterance]:
        """Uses only the batch's letters and speakers. With durations, a `pace` of 2 is twice as fast."""
        raise NotImplementedError

    def loss_terms(self, guidance: float | None = None) -> dict[str, Term]:
        """Training gives --guided-attention. Without it, the terms are those that validation scores."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        save_weights(self, folder)
        self.card.save(folder)

    @property
    def named_rows(self) -> dict[str, NamedRows]:
        return {
            "letters": NamedRows(self.card.symbols, [_LETTERS], lambda folder: Card.load(folder).symbols),
            "speakers": NamedRows(self.card.speakers, [_SPEAKERS], lambda folder: Card.load(folder).speakers),
        }

    def adopt(self, folder: Path) -> list[str]:
        """Takes a saved model's weights, and returns what `start_from` does."""
        theirs, weights = Card.load(folder), read_weights(folder)
        self.card.require_form_of(theirs, f"--init-from: {folder}")
        if _SPEAKERS in weights and weights[_SPEAKERS].shape[1:] == self.speakers.weight.shape[1:]:
            # A new voice starts in the middle of the known ones.
            self.speakers.weight.detach().copy_(weights[_SPEAKERS].mean(0))
        # Only one of the two may have an aligner, which speaking does not need.
        may_be_new = ["aligner"] if theirs.layout.guide != self.card.layout.guide else []
        known = {"letters": theirs.symbols, "speakers": theirs.speakers}
        return start_from(self, weights, folder, self.named_rows, known, may_be_new)


def within(lengths: Tensor, size: int) -> Tensor:
    """Rows by positions: true where there is no padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
