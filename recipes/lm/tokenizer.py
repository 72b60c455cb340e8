"""A new model's tokenizer, which is byte-level BPE, and the tokens of a stream of documents."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.files import cached, digest_source
from common.formats.documents import Documents, Passage, Source

_END = "<|endoftext|>"
_LEARNING_CHARACTERS, _CHUNK_CHARACTERS = 2**27, 2**21


def learn_tokenizer(documents: Documents, size: int, cache_dir: Path | None) -> Path:
    """Returns the folder of a tokenizer that is learnt from the beginning of each training source."""

    def beginning(source: Source) -> Iterator[str]:
        room = _LEARNING_CHARACTERS // len(documents.train)
        for passage in source():
            for text in [passage.text, *(message["content"] for message in passage.messages)]:
                room -= len(text)
                yield from text.split(_END)
            if room <= 0:
                return

    def build(folder: Path) -> None:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
        )
        sources = documents.train.values() if size > len(alphabet) + 1 else ()
        tokenizer.train_from_iterator((text for source in sources for text in beginning(source)), trainer)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(folder)

    return cached(
        cache_dir,
        "lm-tokenizer",
        [documents.key, list(documents.train), size, digest_source(__name__)],
        build,
    )


def token_stream(passages: Iterable[Passage], tokenizer: Any) -> Iterator[tuple[Any, int]]:
    """Runs of tokens, each with its text's size in bytes. An end token stands before and after a document."""
    encode, end, is_open = _encoder(tokenizer), [tokenizer.eos_token_id], False
    yield end, 0
    for chunk in _in_chunks(passages, tokenizer.eos_token):
        for (text, ends), tokens in zip(chunk, encode([text for text, _ in chunk]), strict=True):
            yield tokens, len(text.encode())
            is_open |= bool(text)
            if ends and is_open:
                yield end, 0
                is_open = False


def _in_chunks(passages: Iterable[Passage], end: str) -> Iterator[list[tuple[str, bool]]]:
    """Texts, and whether a document ends after each. An end token that is written out ends one too."""
    chunk, characters = [], 0
    for passage in passages:
        *ended, last = passage.text.split(end)
        chunk += [*((text, True) for text in ended), (last, passage.ends)]
        # A short text costs more than its characters.
        if (characters := characters + len(passage.text) + 64) >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def _encoder(tokenizer: Any) -> Callable[[list[str]], Iterable[Any]]:
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    vocabulary, letters = backend.get_vocab(), bytes_to_unicode()
    if vocabulary.keys() == {*letters.values(), _END} and not backend.normalizer:
        # Without merges, looking the bytes up is a hundred times as fast.
        table = np.array([vocabulary[letters[byte]] for byte in range(256)], np.uint16)
        return lambda texts: (table[np.frombuffer(text.encode(), np.uint8)] for text in texts)
    # It spreads the texts over all cores.
    return lambda texts: (each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False))
