"""From texts to tokens, and from rows of tokens to a batch padded to its longest row."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from common.files.digest import digest_value
from common.files.ragged import Ragged

log = logging.getLogger(__name__)

_CHUNK_ROWS = 4096

Tokens = NDArray[np.int32]
"""A row of (token id, segment id) for each token."""


@dataclass(frozen=True)
class TextDataset:
    """A dataset of (tokens, target), without padding."""

    tokens: Ragged | list[Tokens]
    targets: NDArray[Any]
    lines: NDArray[np.int64]
    """Where each row is in its file."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, row: int) -> tuple[Tokens, NDArray[Any]]:
        return self.tokens[row], self.targets[row]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each row's number of tokens, by which rows of like length are batched together."""
        if isinstance(self.tokens, Ragged):
            return self.tokens.lengths
        return np.array([len(row) for row in self.tokens])


class Collator:
    """Pads rows to the longest, into the model's keyword arguments (`inputs`) and the `targets`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.padding = (tokenizer.pad_token_id, tokenizer.pad_token_type_id)
        self.pads_left = tokenizer.padding_side == "left"
        self.has_segments = "token_type_ids" in tokenizer.model_input_names

    def __call__(self, rows: list[tuple[Tokens, NDArray[Any]]]) -> dict[str, Any]:
        longest = max(len(tokens) for tokens, _ in rows)
        shape = (len(rows), longest)
        ids = np.full(shape, self.padding[0], np.int64)
        segments = np.full(shape, self.padding[1], np.int64)
        mask = np.zeros(shape, np.int64)
        for index, (tokens, _) in enumerate(rows):
            span = slice(longest - len(tokens), None) if self.pads_left else slice(len(tokens))
            ids[index, span] = tokens[:, 0]
            segments[index, span] = tokens[:, 1]
            mask[index, span] = 1
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.has_segments:
            inputs["token_type_ids"] = segments
        targets = np.stack([target for _, target in rows])
        return {
            "inputs": {name: torch.from_numpy(a) for name, a in inputs.items()},
            "targets": torch.from_numpy(targets),
        }


def tokenise(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[list[str]], max_length: int, name: str
) -> Iterator[Tokens]:
    """Yields the tokens of each text or pair, truncated to `max_length`. `name` is for the warning."""
    # A tokenizer remembers its last truncation, and would save it into the model's folder.
    tokenizer = copy.deepcopy(tokenizer)
    full = 0
    for start in range(0, len(texts), _CHUNK_ROWS):
        sides = map(list, zip(*texts[start : start + _CHUNK_ROWS], strict=True))
        encoded = tokenizer(*sides, truncation=True, max_length=max_length, return_token_type_ids=True)
        for ids, segments in zip(encoded["input_ids"], encoded["token_type_ids"], strict=True):
            full += len(ids) == max_length
            yield np.array([ids, segments], dtype=np.int32).T
    if full:
        log.warning(
            "%s: %d of %d rows reach %d tokens, and are cut there", name, full, len(texts), max_length
        )


def digest_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """For a cache's key: all that decides which tokens a text gets."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [tokenizer.get_vocab(), repr(tokenizer.init_kwargs)]
    return digest_value(
        [transformers.__version__, type(tokenizer).__name__, tokenizer.truncation_side, rules]
    )
