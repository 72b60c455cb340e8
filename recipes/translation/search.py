"""Translates lines by beam search, spread over the ranks."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from common.settings import Machine
from common.training import predict_rows
from common.world import World
from recipes.translation.config import Direction
from recipes.translation.model import Translator
from recipes.translation.tokens import Collator

log = logging.getLogger(__name__)

# Where to cut, best first: after a sentence, after a clause, between words.
_BREAKS = (r"[.!?]\s+|[\u3002\uff01\uff1f]", r"[,;:]\s+|[\u3001\uff0c]", r"\s+")


def translate(
    translator: Translator, lines: Sequence[str], direction: Direction, machine: Machine, world: World
) -> list[str]:
    """A line for each line. An empty one stays empty, and a long one is translated in pieces."""
    tokenizer, card = translator.tokenizer, translator.card
    prefix, (start, forced) = card.prefix(direction), translator.turn_to(direction)
    opening = {"decoder_start_token_id": start, "forced_bos_token_id": forced[0] if forced else None}
    pieces = [list(_pieces(line.strip(), tokenizer, card.max_length)) for line in lines]
    if cut := sum(len(parts) > 1 for parts in pieces):
        log.info("lines over %d tokens, which are translated in pieces: %d", card.max_length, cut)
    rows = [(tokenizer(prefix + piece).input_ids, [0]) for parts in pieces for piece in parts]
    if not rows:
        return [""] * len(lines)

    def search(model: Any, batch: dict[str, Tensor]) -> list[tuple[str, bool]]:
        # A model that never ends a sentence would otherwise run to the full length on every batch.
        most, end = model.generation_config.max_length, model.generation_config.eos_token_id
        caps = (3 * batch["attention_mask"].sum(1) + 10).clamp(max=most).tolist()
        ids = model.generate(
            batch["input_ids"], attention_mask=batch["attention_mask"], max_length=max(caps), **opening
        )
        # Each by its own cap, so that the batch's longest row has no say.
        kept = [row[1 + len(forced) : cap] for row, cap in zip(ids.tolist(), caps, strict=True)]
        return [(tokenizer.decode(row, skip_special_tokens=True), end in row) for row in kept]

    collate, lengths = Collator(tokenizer.pad_token_id), [len(source) for source, _ in rows]
    outputs = predict_rows(translator.model, search, rows, machine, world, collate=collate, lengths=lengths)
    if unfinished := sum(not ended for _, ended in outputs):
        log.warning(
            "translations that did not end by themselves, and are cut: %d of %d", unfinished, len(rows)
        )
    found = (text for text, _ in outputs)
    # No character that any tool takes for the end of a line may remain.
    return [" ".join(" ".join(next(found) for _ in parts).splitlines()).strip() for parts in pieces]


def _pieces(text: str, tokenizer: Any, most: int) -> Iterator[str]:
    if len(text) < 2 or len(tokenizer(text, add_special_tokens=False).input_ids) <= most:
        yield from filter(None, [text])
        return
    middle = len(text) // 2
    places = ([found.end() for found in re.finditer(kind, text)] for kind in _BREAKS)
    # Near the ends a cut would gain too little, and the recursion could run deep.
    central = ([place for place in kind if abs(place - middle) < 0.8 * middle] for kind in places)
    cut = min(next(filter(None, central), [middle]), key=lambda place: abs(place - middle))
    for half in (text[:cut], text[cut:]):
        yield from _pieces(half.strip(), tokenizer, most)
