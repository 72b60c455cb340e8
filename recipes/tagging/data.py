"""Reads and tokenises a run's sentences once, into a memory-mapped cache, and learns what their tags are."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from common.files import (
    ModelCard,
    Ragged,
    Splits,
    account,
    digest_source,
    hold_out,
    in_order,
    row_id,
    write_ragged,
)
from common.formats.tagged import PLAIN_TABLE, find_tagged, read_tagged
from common.formats.texts import Example
from common.runtime import InputError
from common.text import (
    Corpus,
    Examples,
    Row,
    cached_corpus,
    digest_sets,
    digest_tokenizer,
    learn_words,
    lone_label,
    plainly_named,
    renaming_advice,
    travel_notes,
    write_sets,
)
from common.text.tagging import MARKED, Decoder, transition, windows
from recipes.tagging.config import Columns, Config, EvalConfig


@dataclass(frozen=True)
class Card(ModelCard):
    """What a tagger learns of its data, and keeps beside its weights."""

    file_name = "tagger.json"

    tags: list[str]
    transitions: list[str]
    """The kinds of neighbouring tags that training saw. Empty where tags mark no entities."""
    max_length: int
    overlap: float
    columns: Columns = field(default_factory=Columns)
    """As the training data was read, and so by default any scored data."""
    word_pattern: str = learn_words(list)
    """Finds the words of raw text, as the training data has them."""

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.tags, self.transitions)


@dataclass(frozen=True)
class Windows:
    """The training rows: each window's tokens, and their targets."""

    stored: Ragged
    sentences: Sequence[Example]

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, row: int) -> Row:
        return self.stored[row], self.stored[row][:, 1]

    def row_id(self, row: int) -> str:
        """That of the window's sentence."""
        _, words, tags = self.sentences[self._sentence_numbers[row]]
        return row_id(words, tags)

    @cached_property
    def _sentence_numbers(self) -> list[int]:
        # Each word has a target in one window, and they keep their order.
        counted = np.cumsum([(self.stored[row][:, 1] >= 0).sum() for row in range(len(self))])
        return list(np.cumsum([len(each.texts) for each in self.sentences]).searchsorted(counted))


def load_corpus(config: Config, tokenizer: Any, max_length: int) -> tuple[Corpus, Card]:
    """Every rank calls this, and one of them builds the cache."""
    data = config.data or travel_notes(config.cache_dir)
    splits = plainly_named(find_tagged(data, config, config.cache_dir))
    digests = digest_sets({"train": splits.only("train", PLAIN_TABLE), **splits.val, **splits.test})
    key = [config.tag_names, config.overlap, max_length, digest_tokenizer(tokenizer), digest_source(__name__)]
    build = partial(_build, splits, config, tokenizer, max_length)
    corpus = cached_corpus("tagging", config, splits, digests, key, build)
    return corpus, Card.load(corpus.folder)


def _build(splits: Splits, config: Config, tokenizer: Any, max_length: int, folder: Path) -> None:
    places: dict[str, str] = {}

    def noting_places() -> Iterator[Example]:
        for place, sentence in read_tagged(splits.only("train"), config):
            places.update({tag: place for tag in sentence.label if tag not in places})
            yield sentence

    sentences = Examples.write(folder / "all-rows", noting_places())
    tags, transitions = learn_tags((each.label for each in sentences), places, bool(config.tag_column))
    account.note(f"{len(tags)} tags, which {'mark entities' if transitions else 'are for single words'}")
    columns = Columns(**{name: getattr(config, name) for name in vars(Columns())})
    word_pattern = learn_words(lambda: (each.texts for each in sentences))
    card = Card(tags, transitions, max_length, config.overlap, columns, word_pattern)
    card.save(folder)

    held = hold_out(sentences.ids(config.split_seed), config) if splits.holds_out(config) else None
    scored = {name: read_scored(paths, config, card) for name, paths in (splits.val | splits.test).items()}
    train = write_sets(sentences, held, scored, config.split_seed)["train"]
    numbers = {tag: number for number, tag in enumerate(tags)}
    targets = ((words, [numbers[tag] for tag in its]) for _, words, its in train)
    write_ragged(folder / "windows", (window for window, _ in rows_of(targets, tokenizer, card)), np.int32)


def learn_tags(
    sentences: Iterable[Sequence[str]], places: dict[str, str], is_chosen: bool = False
) -> tuple[list[str], list[str]]:
    """Returns the card's tags and transitions, from each sentence's tags.

    `places` says where each tag first occurs, and `is_chosen` that the user has named their column.
    """
    counts, pairs = Counter[str](), set[tuple[str, str]]()
    for tags in sentences:
        counts.update(tags)
        pairs.update(pairwise(["O", *tags, "O"]))
    if len(counts) < 2:
        raise InputError(f"the training data needs at least two tags, but has {[*counts]}. See --tag-column.")
    if all(tag.isdecimal() for tag in counts):
        raise InputError("the tags are numbers. Give their names in order, as in --tag-names O B-PER I-PER.")
    if all(len(tag) > 2 and tag[0] == tag[-1] == '"' for tag in counts):
        raise InputError(f"{places[next(iter(counts))]}: the tags are in quotes. Add --quotes csv.")
    if not is_chosen and (tag := lone_label(counts)):
        raise InputError(f"{places[tag]}: the tag {tag!r} occurs once, as most do. Give --tag-column.")
    strays = [tag for tag in counts if tag != "O" and not MARKED.fullmatch(tag)]
    # Parts of speech may have an O too, but never for most words.
    if 2 * len(strays) >= len(counts) and 2 * counts["O"] <= counts.total():
        return in_order(counts), []
    for tag in strays:
        raise InputError(
            f"{places[tag]}: {tag!r} is neither O nor like B-PER or I-PER, as entities' tags are"
        )
    return in_order(counts), sorted({transition(*pair) for pair in pairs})


def read_scored(paths: list[Path], options: Any, card: Card) -> list[Example]:
    """Reads a set to score. A rare tag may well be missing from the training data, but not most of them."""
    placed, known = list(read_tagged(paths, options)), set(card.tags)
    if unknown := [(place, tag) for place, sentence in placed for tag in sentence.label if tag not in known]:
        first = f"{unknown[0][0]}: the training data has no tag {unknown[0][1]!r}"
        if 2 * len(unknown) > sum(len(sentence.label) for _, sentence in placed):
            raise InputError(f"{first}, nor most of the others. See --tag-column and --tag-names.")
        first = first.removeprefix(f"{paths[0].parent}/")
        account.note(f"{first}. No model can get these {len(unknown)} words right.", is_warning=True)
    return [sentence for _, sentence in placed]


def require_same_names(sets: Iterable[list[Path]], options: EvalConfig, card: Card) -> None:
    """Refuses a type that --model lacks, while one of its own is unaccounted for and may be the same."""

    def kind(tag: str) -> str:
        return (card.transitions and (marked := MARKED.fullmatch(tag)) and marked[2]) or tag

    placed = (each for paths in sets for each in read_tagged(paths, options))
    found: dict[str, str] = {}
    for place, sentence in placed:
        found |= {kind(tag): place for tag in sentence.label if kind(tag) not in found}
    own, named = dict.fromkeys(map(kind, card.tags)), [t.partition("=")[2] for t in options.rename_classes]
    spare = [each for each in own if each not in found and each not in named]
    if spare and (unknown := [each for each in found if each not in own]):
        raise InputError(
            f"{found[unknown[0]]}: the model has no {' or '.join(map(repr, unknown[:8]))}, and the data has"
            f" none of some of the model's. {renaming_advice(spare)}. {spare[0]}={spare[0]} keeps a name, and"
            " tags that are numbers need --tag-names."
        )


def rows_of(
    texts: Iterable[tuple[Sequence[str], Sequence[int]]], tokenizer: Any, card: Card
) -> Iterator[Row]:
    """Yields the windows of each text's words and targets, in which the targets keep the texts' order."""
    if not tokenizer.is_fast:
        raise InputError("tagging needs a tokenizer that gives offsets: one with a tokenizer.json")
    found = windows(tokenizer.backend_tokenizer, texts, card.max_length, card.overlap, stand_in(tokenizer))
    return ((window, window[:, 1]) for window in found)


def stand_in(tokenizer: Any) -> int:
    """The token of a word that the tokenizer drops."""
    return int(tokenizer.unk_token_id or tokenizer.pad_token_id)
