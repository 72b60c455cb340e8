"""From parallel text to batches: the vocabulary, the cleaned pairs as token ids in a cache, and padding."""

import json
import logging
import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from common.data import Mixture, mixing_weights
from common.files import ModelCard, Ragged, account, cached, digest_source, on_disk, write_ragged
from common.formats import parallel
from common.formats.parallel import Corpus, Direction, PairSet
from common.runtime import InputError, counted
from common.text import IGNORED, bilingual_sentences, translating, vocabulary
from common.training import padded_size
from recipes.translation.config import Config, PackConfig, Search

log = logging.getLogger(__name__)

# More would hardly change the merges, and the learner's memory would grow with the data.
_PAIRS_FOR_VOCABULARY = 500_000
_PAIRS_AT_ONCE = 2000
_CLEANING = ("min_length", "max_length", "max_difference", "max_ratio", "ratio_over")


@dataclass(frozen=True)
class Card(ModelCard):
    """What a saved translator needs beside transformers' files: how text goes in, and how to search."""

    file_name = "translator.json"

    directions: list[Direction]
    prefixes: list[str]
    """For each direction, what goes before a source, such as T5's task or a language tag."""
    max_length: int
    beams: int = 4
    length_penalty: float = 1.0
    codes: dict[str, str] = field(default_factory=dict)
    """For a model such as mBART or NLLB, its own code for each language."""
    max_sentences: int = 1
    """How many the model has learnt to take at once. A line with more is translated in pieces."""
    max_ratio: int = 3
    """A translation is cut at this many times its source's tokens, and ten more."""

    @property
    def by_direction(self) -> dict[Direction, str]:
        """The prefixes."""
        return dict(zip(self.directions, self.prefixes, strict=True))

    @property
    def described(self) -> str:
        return ", ".join(" to ".join(direction) for direction in self.directions)

    def prefix(self, direction: Direction) -> str:
        if direction not in self.directions:
            raise InputError(f"the model translates {self.described}, and not {' to '.join(direction)}")
        return self.by_direction[direction]

    def set_languages(self, tokenizer: Any, direction: Direction) -> None:
        """From now on, a tokenizer with language codes marks sources and targets with these."""
        if self.codes:
            tokenizer.src_lang, tokenizer.tgt_lang = (self.codes[language] for language in direction)

    def searching(self, search: Search) -> Self:
        """A copy with the beam search settings that the flags give."""
        penalty = self.length_penalty if search.length_penalty is None else search.length_penalty
        return replace(self, beams=search.beams or self.beams, length_penalty=penalty)


def load_corpus(config: Config | PackConfig) -> Corpus:
    """The sets that the flags name, or the demo's. Only a run holds pairs out, so a pack has them all."""
    data, known = config.data and on_disk(config.data, config.cache_dir), []
    if data:
        known = list(dict.fromkeys(packed.direction for packed in parallel.packed_sets(data)))
    elif not config.train_files:
        data, known = bilingual_sentences(config.cache_dir), [("en", "de")]
    named = {"train": config.train_files, "val": config.val_files, "test": config.test_files}
    of_a_run = (config, config.plain_only) if isinstance(config, Config) else ()
    return parallel.open_corpus(data, config.directions(known), config, named, config.cache_dir, *of_a_run)


def pack(config: PackConfig) -> None:
    """`samestep pack translation`: the pairs as tar shards, for any vocabulary, cleaning and direction."""
    parallel.write_packed(load_corpus(config), config.out)
    log.info("train on them with --data %s", shlex.quote(str(config.out)))


def learnt_vocabulary(corpus: Corpus, config: Config) -> Any:
    """A joint BPE tokenizer, learnt from a sample of the training pairs and cached."""

    def texts() -> Iterator[str]:
        # An equal allowance for each set, taken from all over it, keeps a small language in the vocabulary.
        for pairs in corpus.train:
            stride = math.ceil(pairs.count * len(corpus.train) / _PAIRS_FOR_VOCABULARY)
            yield from (text for pair in islice(pairs, 0, None, stride) for text in pair[:2])

    build = partial(vocabulary.learn_vocabulary, texts(), config.vocab_size)
    folder = cached(config.cache_dir, "vocabulary", [*map(_key, corpus.train), config.vocab_size], build)
    return PreTrainedTokenizerFast.from_pretrained(folder)


class TokenPairs:
    """The training rows as (source ids, target ids), cleaned and memory-mapped."""

    def __init__(self, corpus: Corpus, tokenizer: Any, card: Card, config: Config) -> None:
        config = replace(config, max_length=card.max_length)
        cleaning = [getattr(config, name) for name in _CLEANING]
        key = [*map(_key, corpus.train), vocabulary.digest_vocabulary(tokenizer), card.prefixes, card.codes]
        build = partial(_write_tokens, corpus.train, tokenizer, card, config)
        folder = cached(config.cache_dir, "tokens", [key, cleaning, config.max_unknown], build)
        self._ids, self._folder = Ragged(folder / "ids"), folder
        self._sizes, sentences, ratio = json.loads((folder / "shapes.json").read_bytes())
        self.card = replace(card, max_sentences=sentences, max_ratio=ratio)
        """With the limits that these pairs teach."""
        longest = self.lengths.max()
        for flag, most in (("--max-tokens", config.max_tokens), ("--device-tokens", config.device_tokens)):
            if most and longest > most:
                raise InputError(f"a pair has {longest} tokens, over {flag} {most}. Lower --max-length.")

    def __len__(self) -> int:
        return len(self._ids) // 2

    def __getitem__(self, row: int) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._ids[2 * row], self._ids[2 * row + 1]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each pair's source and target length, from a file that all ranks of a machine map."""
        return np.asarray(np.memmap(self._folder / "lengths", np.int64, "r")).reshape(-1, 2)

    def weights(self, temperature: float | None, replacement: bool) -> Mixture | NDArray[np.float64] | None:
        """For drawing small directions more often."""
        mix = mixing_weights if replacement else Mixture
        return mix(list(map(range, self._sizes)), temperature=temperature) if temperature else None


def _key(pairs: PairSet) -> list[Any]:
    """A cache holds only for these pairs, the code that built it, and the files that its notes name."""
    code, files = (digest_source(__name__), tokenizers.__version__), [path.name for path in pairs.paths]
    return [code, files, pairs.name, pairs.direction, pairs.digest, sorted(pairs.held_out)]


def _write_tokens(sets: list[PairSet], tokenizer: Any, card: Card, config: Config, folder: Path) -> None:
    """Sources and targets alternate in one ragged array, so that one pass writes both."""
    sizes, sentences, ratios = Counter[Direction](), Counter[int](), {card.max_ratio}

    def rows() -> Iterator[list[int]]:
        for pairs in sets:
            for text, source, target in _cleaned(pairs, tokenizer, card, config):
                sizes[pairs.direction] += 1
                sentences[max(1, len(translating.sentences_of(text, pairs.direction[0])))] += 1
                ratios.add(math.ceil((len(target) - 9) / len(source)))  # The least that would not cut it.
                yield from (source, target)

    write_ragged(folder / "ids", rows(), np.uint16 if len(tokenizer) <= 2**16 else np.int32)
    with (folder / "lengths").open("wb") as file:
        file.writelines(piece.tobytes() for piece in Ragged(folder / "ids").lengths_in_pieces())
    # What nine in ten sources don't exceed. A corpus of sentences has a few longer lines, which teach little.
    usual = min(n for n in sentences if sum(sentences[m] for m in range(n + 1)) >= 0.9 * sentences.total())
    (folder / "shapes.json").write_text(json.dumps([list(sizes.values()), usual, max(ratios)]))


def _cleaned(
    pairs: PairSet, tokenizer: Any, card: Card, config: Config
) -> Iterator[tuple[str, list[int], list[int]]]:
    """The source's text and both sides' ids, for each pair that the length rules keep."""
    card.set_languages(tokenizer, pairs.direction)
    prefix, stream = card.prefix(pairs.direction), counted(pairs, f"tokenising {pairs.name}", unit="pairs")
    added = len(tokenizer(prefix.rstrip()).input_ids), len(tokenizer(text_target="").input_ids)
    unknown, unknowns, subwords, kept = tokenizer.unk_token_id, [0, 0], [0, 0], 0
    with account.LeftOut(pairs.name) as left_out:
        while chunk := list(islice(stream, _PAIRS_AT_ONCE)):
            sources, targets = [prefix + pair[0] for pair in chunk], [pair[1] for pair in chunk]
            encoded = tokenizer(sources, text_target=targets, return_attention_mask=False)
            for (text, *_), source, target in zip(chunk, encoded.input_ids, encoded.labels, strict=True):
                # Counted before the cleaning, which would drop just the pairs that the vocabulary fails on.
                for side, ids in enumerate((source, target)):
                    unknowns[side] += ids.count(unknown)
                    subwords[side] += len(ids) - added[side]
                # After a prefix, a space alone may be a token.
                lengths = (len(source) - added[0]) * bool(text), len(target) - added[1]
                if rule := _broken_rule(*lengths, config):
                    left_out.add(rule, repr(text[:40]), unit="pair")
                else:
                    kept += 1
                    yield text, source, target
    shares = [count / max(1, total) for count, total in zip(unknowns, subwords, strict=True)]
    if config.max_unknown is not None and shares[1] > config.max_unknown:
        raise InputError(
            f"{pairs.name}: the vocabulary can't write {pairs.direction[1]}. It lacks the characters of"
            f" {shares[1]:.0%} of the targets' tokens, which would be lost. Choose a --model"
            " or --tokenizer that knows the language, or raise --max-unknown."
        )
    if not kept:
        raise InputError(f"{pairs.name}: no pair is left. Loosen --min-length, --max-length or --max-ratio.")
    if any(shares):
        unread = f"{100 * shares[0]:.2g}% of the sources' tokens are unknown, and {100 * shares[1]:.2g}%"
        account.note(f"{pairs.name}: the vocabulary lacks characters: {unread} of the targets'", True)


def _broken_rule(source: int, target: int, config: Config) -> str | None:
    """The flag that drops a pair of so many subwords, or None if it is kept."""
    short, long = sorted((source, target))
    if short < config.min_length:
        return f"--min-length {config.min_length}"
    if long > config.max_length:
        return f"--max-length {config.max_length}"
    if config.max_difference is not None and long - short > config.max_difference:
        return f"--max-difference {config.max_difference}"
    if config.max_ratio and long > max(config.max_ratio * max(short, 1), config.ratio_over):
        return f"--max-ratio {config.max_ratio:g}"
    return None


@dataclass(frozen=True)
class Collator:
    """Pads pairs into the model's inputs. `real` lists the flat positions of labels that aren't padding.

    A batch within `padding_limit` tokens is padded further, to one of a few shapes within the model's
    `positions`. It has no `real`, whose length would be one more to vary.
    """

    pad: int
    padding_limit: int = 0
    positions: int | None = None

    def __call__(self, rows: Sequence[tuple[Any, Any]]) -> dict[str, Tensor]:
        sides = [list(side) for side in zip(*rows, strict=True)]
        count, lengths = len(rows), [max(map(len, side)) for side in sides]
        if in_few_shapes := count * max(lengths) <= self.padding_limit:
            count = padded_size(count)
            lengths = [min(size, self.positions or size) for size in map(padded_size, lengths)]
            sides[0] += sides[0][:1] * (count - len(rows))  # A source without any token may give NaN.
        sources, labels = (_padded(side, count, length) for side, length in zip(sides, lengths, strict=True))
        batch = {
            "input_ids": sources.masked_fill(sources == IGNORED, self.pad),
            "attention_mask": (sources != IGNORED).long(),
            "labels": labels,
        }
        # Found here, since nonzero() on a GPU would make the host wait for it.
        return batch if in_few_shapes else batch | {"real": (labels.flatten() != IGNORED).nonzero()[:, 0]}


def count_targets(batch: dict[str, Tensor]) -> int:
    return int((batch["labels"] != IGNORED).sum())


def _padded(rows: Sequence[Any], count: int, length: int) -> Tensor:
    padded = np.full((count, length), IGNORED)
    for place, row in enumerate(rows):
        padded[place, : len(row)] = row
    return torch.from_numpy(padded)
