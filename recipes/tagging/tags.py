"""What a sentence's tags mean, and the likeliest tags that make sense together."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from common.files.cards import ModelCard
from common.files.labels import in_order, warn_of_lone_labels
from common.runtime.errors import InputError
from recipes.tagging.config import Columns

Spans = dict[tuple[int, int], str]
"""A type for each first word and the word after the last."""

_MARKED = re.compile(r"([BIMESLU])(?:[-_](.+))?")


@dataclass(frozen=True)
class Card(ModelCard):
    """A tagger's tags, and how it reads a long text."""

    file_name = "tagger.json"

    tags: list[str]
    transitions: list[str]
    """The kinds of neighbouring tags that training saw. Empty where tags mark no entities."""
    max_length: int
    overlap: float
    columns: Columns = field(default_factory=Columns)
    """As the training data was read, and so by default any scored data."""

    def spans(self, tags: Sequence[str]) -> Spans:
        """The entities, or where the tags mark none, each word alone."""
        return entities(tags) if self.transitions else {(n, n + 1): tag for n, tag in enumerate(tags)}

    def decode(self, scores: NDArray[np.float32]) -> list[int]:
        """From log-probabilities by word and tag, the likeliest tags that keep to the data's scheme.

        Taken word by word, a doubtful entity falls into pieces, and each piece is a wrong entity.
        """
        if not (self.transitions and len(scores)):
            return scores.argmax(1).tolist()
        # Viterbi's algorithm. The last row and column of the penalties stand for the sentence's ends.
        penalties, best, sources = self._penalties, self._penalties[-1, :-1] + scores[0], []
        for word in scores[1:]:
            reached = best[:, None] + penalties[:-1, :-1]
            sources.append(reached.argmax(0))
            best = reached.max(0) + word
        path = [int((best + penalties[:-1, -1]).argmax())]
        for source in reversed(sources):
            path.append(int(source[path[-1]]))
        return path[::-1]

    @cached_property
    def _penalties(self) -> NDArray[np.float64]:
        tags, seen = [*self.tags, "O"], set(self.transitions)
        return np.array([[0 if _transition(a, b) in seen else -1e4 for b in tags] for a in tags])


def learn_tags(sentences: Iterable[tuple[str, Sequence[str]]]) -> tuple[list[str], list[str]]:
    """The card's tags and transitions, from each training sentence's place and tags."""
    places: dict[str, str] = {}
    counts: Counter[str] = Counter()
    pairs: set[tuple[str, str]] = set()
    for place, tags in sentences:
        places |= {tag: place for tag in tags if tag not in places}
        counts.update(tags)
        pairs.update(pairwise(["O", *tags, "O"]))
    if len(places) < 2:
        raise InputError(
            f"the training data needs at least two tags, but has {list(places)}. See --tag-column."
        )
    if all(tag.isdecimal() for tag in places):
        raise InputError("the tags are numbers. Give their names in order, as in --tag-names O B-PER I-PER.")
    if all(len(tag) > 2 and tag[0] == tag[-1] == '"' for tag in places):
        raise InputError(
            f"{next(iter(places.values()))}: the tags are in quotes. Save the file without them."
        )
    warn_of_lone_labels(counts, "Are --word-column and --tag-column right?")
    strays = [tag for tag in places if tag != "O" and not _MARKED.fullmatch(tag)]
    # Parts of speech may have an O too, but never for most words.
    if 2 * len(strays) >= len(places) and 2 * counts["O"] <= counts.total():
        return in_order(places), []
    if strays:
        raise InputError(
            f"{places[strays[0]]}: {strays[0]!r} is neither O nor like B-PER or I-PER, as entities' tags are"
        )
    return in_order(places), sorted({_transition(*pair) for pair in pairs})


def entities(tags: Sequence[str]) -> Spans:
    """As conlleval and seqeval read IOB1, IOB2 and IOBES: an I that continues nothing begins an entity."""
    found, start, (last_mark, last_kind) = {}, 0, _parts("O")
    for place, (mark, kind) in enumerate(map(_parts, [*tags, "O"])):
        if not (mark in "IE" and last_mark in "BI" and kind == last_kind):
            if last_mark != "O":
                found[start, place] = last_kind
            start = place
        last_mark, last_kind = mark, kind
    return found


def _parts(tag: str) -> tuple[str, str]:
    """The mark and the entity's type. BMES's middle, and BILOU's last and unit, get IOBES's letters."""
    match = _MARKED.fullmatch(tag)
    return (
        ({"M": "I", "L": "E", "U": "S"}.get(match[1], match[1]), match[2] or "entity") if match else ("O", "")
    )


def _transition(before: str, after: str) -> str:
    """Without the types, so that a little data shows all of a scheme. It only matters where one goes on."""
    (last_mark, last_kind), (mark, kind) = _parts(before), _parts(after)
    if mark in "IE":
        return f"{last_mark}{mark}" if kind == last_kind else f"/{mark}"
    return f"{last_mark}/"
