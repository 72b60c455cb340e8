"""Tokenises each set once, into a memory-mapped cache, and cuts rows from that."""

import json
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.files import Ragged, account, cached, count_shared, digest_source, write_ragged
from common.formats.documents import Documents, Passage
from common.formats.packed_documents import pack_documents
from common.runtime import InputError
from common.text import IGNORED, digest_tokenizer
from common.text.causal import Pieces
from common.text.chat import ChatFormat, Rendered
from recipes.lm.config import PackConfig
from recipes.lm.tokenizer import token_stream

_CHATS_AT_ONCE = 1024


class TextRows:
    """A set's documents end to end, cut into full rows. Every token is the target of one row."""

    def __init__(self, stem: Path, tokenizer: Any, length: int) -> None:
        self.stem, self._runs, self._end = stem, Ragged(stem), tokenizer.eos_token_id
        # A model that has always had a start token goes astray without one, also in the middle of a text.
        self._start = start_tokens(tokenizer)
        self._stride = length - len(self._start)
        self.lengths = np.broadcast_to(np.int64(length), len(self))

    def __len__(self) -> int:
        return -(-(len(self._runs.values) - 1) // self._stride)

    def __getitem__(self, row: int) -> Pieces:
        tokens = self._runs.values[row * self._stride :][: self._stride + 1].astype(np.int64)
        inputs, targets = tokens[:-1].copy(), tokens[1:]
        # The token that ends a document is also the first input of the next.
        starts = np.flatnonzero(inputs == self._end)
        if self._start:
            inputs[starts] = self._start
            if tokens[0] != self._end:
                inputs, targets, starts = (
                    np.append(self._start, inputs),
                    np.append(IGNORED, targets),
                    starts + 1,
                )
        cuts = starts[starts > 0]
        return list(zip(np.split(inputs, cuts), np.split(targets, cuts), strict=True))


class ChatRows:
    """A row for each chat, with targets in the answers alone."""

    def __init__(self, stem: Path) -> None:
        self.stem, self._chats = stem, Ragged(stem)
        self.lengths, self.lines = self._chats.lengths - 1, np.load(f"{stem}.lines.npy")

    def __len__(self) -> int:
        return len(self._chats)

    def __getitem__(self, row: int) -> Pieces:
        tokens, is_answer = self._chats[row].T
        return [(tokens[:-1], np.where(is_answer[1:], tokens[1:], IGNORED))]


Rows = TextRows | ChatRows


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def marked_text(pieces: Pieces, tokenizer: Any) -> str:
    """A row as the model sees it, with what is trained on between ⟦ and ⟧."""
    text = ""
    for inputs, targets in pieces:
        tokens, is_trained = np.append(inputs, targets[-1]), np.append(False, targets != IGNORED)
        cuts = np.flatnonzero(np.diff(is_trained)) + 1
        for number, run in enumerate(np.split(tokens, cuts)):
            text += ("⟦{}⟧" if number % 2 else "{}").format(tokenizer.decode(run.tolist()))
    return text


def facts_of(rows: Rows) -> dict[str, int]:
    """The `bytes` of the text that a set's targets stand for, and the rows `shared` with training."""
    return json.loads(Path(f"{rows.stem}.json").read_bytes())


def load_sets(
    documents: Documents, tokenizer: Any, length: int, config: Any
) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """The training sources and the sets to score. Every rank calls this, and one builds the cache."""
    chat = ChatFormat(tokenizer) if documents.are_chats else None
    splits = {"train": documents.train, "scored": documents.val | documents.test}

    def build(folder: Path) -> None:
        trained = []
        for split, sources in splits.items():
            for number, (name, source) in enumerate(sources.items()):
                stem = folder / f"{split}-{number}"
                passages = _noting_ids(source(), ids_file := Path(f"{stem}.ids"))
                if chat:
                    size = _write_chats(stem, name, passages, chat, length, config.skip_bad_rows)
                else:
                    size = _write_texts(stem, name, passages, tokenizer)
                ids, shared = np.memmap(ids_file, "<u8", "r"), 0
                if split == "train":
                    trained.append(ids)
                else:
                    shared = count_shared(trained, ids, name, "chats" if chat else "passages")
                Path(f"{stem}.json").write_text(json.dumps({"bytes": size, "shared": shared}))

    rules = [length, tokenizer.chat_template, config.skip_bad_rows] if chat else None
    tokens = [digest_tokenizer(tokenizer), tokenizer.bos_token, tokenizer.eos_token]
    key = [documents.key, list(map(list, splits.values())), tokens, rules, digest_source(__name__)]
    folder = cached(config.cache_dir, "lm", key, build)
    rows = ChatRows if chat else partial(TextRows, tokenizer=tokenizer, length=length)
    train, scored = (
        {name: rows(folder / f"{split}-{number}") for number, name in enumerate(sources)}
        for split, sources in splits.items()
    )
    return train, scored


def _noting_ids(passages: Iterable[Passage], path: Path) -> Iterator[Passage]:
    with path.open("wb") as file:
        for passage in passages:
            file.write(passage.identity())
            yield passage


def _write_texts(stem: Path, name: str, passages: Iterable[Passage], tokenizer: Any) -> int:
    total = 0

    def runs() -> Iterator[Any]:
        nonlocal total
        for tokens, size in token_stream(passages, tokenizer):
            total += size
            yield tokens

    write_ragged(stem, runs(), np.uint16 if len(tokenizer) <= 2**16 else np.uint32)
    if not total:
        raise InputError(f"the {name} data has no text")
    account.note(f"{name}: {len(Ragged(stem).values) - 1:,} tokens, for {total:,} bytes")
    return total


def _write_chats(
    stem: Path, name: str, passages: Iterator[Passage], chat: ChatFormat, length: int, skips: bool
) -> int:
    lines, too_long, total, answer_tokens = array("q"), array("q"), 0, 0

    def texts() -> Iterator[tuple[Passage, Rendered]]:
        for passage in passages:
            try:
                yield from ((passage, text) for text in chat.rendered(passage.messages, passage.tools))
            except ValueError as fault:
                left_out.bad_row(passage.where, str(fault))

    def rows() -> Iterator[NDArray[np.int32]]:
        nonlocal total, answer_tokens
        remaining = texts()
        while some := list(islice(remaining, _CHATS_AT_ONCE)):
            for (passage, text), row in zip(some, chat.marked([text for _, text in some]), strict=True):
                # Cut short, it would teach the model to answer without ending, or without the question.
                if len(row) > length:
                    too_long.append(len(row))
                    left_out.add(f"over {length:,} tokens (--max-length)", passage.where, warn=True)
                    continue
                lines.append(passage.line)
                total, answer_tokens = total + chat.answer_bytes(text), answer_tokens + int(row[:, 1].sum())
                yield row

    with account.LeftOut(name, skips) as left_out:
        write_ragged(stem, rows(), np.int32)
        count = len(lines) + len(too_long)
        if too_long and (not lines or (len(too_long) > max(1, count // 10) and not skips)):
            raise InputError(
                f"{name}: {len(too_long):,} of {count:,} chats have over {length:,} tokens. Give --max-length"
                f" {max(too_long)} to keep them all{', or --skip-bad-rows to leave them out' * bool(lines)}."
            )
        if not lines:
            raise InputError(f"the {name} data has no chat that can be used")
    np.save(f"{stem}.lines.npy", lines)
    tokens = len(Ragged(stem).values)
    account.note(f"{name}: {len(lines):,} chats of {tokens:,} tokens, {answer_tokens:,} of them in answers")
    return total


def pack(config: PackConfig) -> None:
    """`samestep pack`."""
    pack_documents(config.data, config, list(config.shares), config.out)
