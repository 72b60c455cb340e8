"""From words to rows of tokens. A long text becomes several overlapping rows, and each word counts in one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.runtime.errors import InputError

IGNORED = -100
_AT_ONCE = 512

Row = NDArray[np.int32]
"""For each token, its id and its target. Only the first token of a word that counts here has a target."""


def windows(
    tokenizer: Any, texts: Iterable[tuple[Sequence[str], Sequence[int]]], max_length: int, overlap: float
) -> Iterator[Row]:
    """The rows of each text's words and targets, in which the targets come in the texts' order."""
    if not tokenizer.is_fast:
        raise InputError("tagging needs a tokenizer that gives offsets: one with a tokenizer.json")
    probe = tokenizer("a", return_special_tokens_mask=True)
    first = probe.special_tokens_mask.index(0)
    after = first + probe.special_tokens_mask.count(0)
    opening, closing = probe.input_ids[:first], probe.input_ids[after:]
    room, remaining = max_length - len(opening) - len(closing), iter(texts)
    stand_in = [tokenizer.unk_token_id or tokenizer.pad_token_id]

    while some := list(islice(remaining, _AT_ONCE)):
        # As running text, since some vocabularies spell a word differently after a space.
        joined = [" ".join(words) for words, _ in some]
        encoded = tokenizer(joined, add_special_tokens=False, return_offsets_mapping=True)
        for (words, targets), ids, offsets in zip(
            some, encoded.input_ids, encoded.offset_mapping, strict=True
        ):
            # A tokenizer drops a word of control characters, which must still get a tag.
            pieces = [tokens[:room] or stand_in for tokens in _by_word(words, ids, offsets)]
            for seen, counted in _cut(list(map(len, pieces)), room, int(overlap * room)):
                row = [(token, IGNORED) for token in opening]
                for word in seen:
                    row.append((pieces[word][0], targets[word] if word in counted else IGNORED))
                    row += [(token, IGNORED) for token in pieces[word][1:]]
                yield np.array(row + [(token, IGNORED) for token in closing], np.int32)


def _by_word(words: Sequence[str], ids: list[int], offsets: list[tuple[int, int]]) -> list[list[int]]:
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    pieces: list[list[int]] = [[] for _ in words]
    for token, word in zip(ids, ends.searchsorted([end for _, end in offsets]).tolist(), strict=True):
        pieces[word].append(token)
    return pieces


def _cut(lengths: list[int], room: int, overlap: int) -> Iterator[tuple[range, range]]:
    """Each window's words, and those among them that count. Two windows divide what they share."""
    starts = np.cumsum([0, *lengths])
    first = done = 0
    while done < len(lengths):
        end = int(starts.searchsorted(starts[first] + room, "right")) - 1
        following = end
        if end < len(lengths):  # The next window must reach at least one word further.
            following = int(starts.searchsorted(max(starts[end] - overlap, starts[end + 1] - room)))
        counted = range(done, max(done + 1, (following + end) // 2))
        yield range(first, end), counted
        first, done = following, counted.stop
