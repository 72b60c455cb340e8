"""`--pack`: rows lie end to end in a few lanes, so that steps stay random and hardly any padding is computed.

A mask keeps each row to itself. Models differ in how they take masks and positions, and some go wrong
without a word, so `packing_for` first compares the logits with those of padded rows.
"""

import heapq
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from common.training.evaluation import evaluating
from recipes.bert.model import TAKE_READY_MASKS, padded_logits
from recipes.bert.tokens import Collator, TextDataset, Tokens

log = logging.getLogger(__name__)

# Attention costs the square of a lane's length, and narrower lanes fill less evenly.
_LANE_TOKENS = 32
_DOUBLING_LENGTH = 600
"""In a lane of about this length, attention costs as much as all the rest."""
_CHECKED_ROWS = 4
_LAID_OUT_AS_BERT = ("bert", "roberta", "xlm-roberta")

Row = tuple[Tokens, NDArray[Any]]


@dataclass(frozen=True)
class Packer:
    pad: int
    has_segments: bool
    first_position: int
    in_one_lane: bool = False
    lanes: int | None = None
    """Default: as many as cost least."""

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        lengths = [len(tokens) for tokens, _ in rows]
        offsets = [0, *accumulate(lengths)]
        in_order = [(0, start) for start in offsets[:-1]], (1, offsets[-1])
        places, shape = in_order if self.in_one_lane else _laid_out(lengths, self.lanes)
        ids, owners = np.full(shape, self.pad), np.full(shape, -1)
        segments, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for owner, ((tokens, _), (lane, start)) in enumerate(zip(rows, places, strict=True)):
            span = lane, slice(start, start + len(tokens))
            ids[span], segments[span], owners[span] = tokens[:, 0], tokens[:, 1], owner
            positions[span] = self.first_position + np.arange(len(tokens))
        inputs = {"input_ids": ids, "position_ids": positions} | (
            {"token_type_ids": segments} if self.has_segments else {}
        )
        bounds = None
        if self.in_one_lane:
            from recipes.bert.varlen import Bounds  # Only --varlen needs that file.

            bounds = Bounds(torch.tensor(offsets), min(lengths), max(lengths))
        return {
            "inputs": {name: torch.from_numpy(values) for name, values in inputs.items()},
            "owners": torch.from_numpy(owners),
            "starts": torch.tensor([lane * shape[1] + start for lane, start in places]),
            "targets": torch.from_numpy(np.stack([target for _, target in rows])),
            "bounds": bounds,
        }


def _laid_out(lengths: list[int], lanes: int | None) -> tuple[list[tuple[int, int]], tuple[int, int]]:
    """Each row's lane and start, and the lanes' number and length."""
    rows, narrow = len(lengths), max(1, sum(lengths) // max(_LANE_TOKENS, *lengths))
    # Rows of like length fill only those lanes evenly among which they divide.
    counts = {narrow, -(-narrow // 2), *(-(-rows // 2**power) for power in range(5))}
    layouts = (_in_lanes(lengths, count) for count in ([lanes] if lanes else sorted(counts)))
    return min(layouts, key=lambda layout: math.prod(layout[1]) * (1 + layout[1][1] / _DOUBLING_LENGTH))


def _in_lanes(lengths: list[int], count: int) -> tuple[list[tuple[int, int]], tuple[int, int]]:
    """The longest row goes into the emptiest lane."""
    lanes = [(0, lane) for lane in range(count)]
    places = {}
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        filled, lane = lanes[0]
        places[row] = lane, filled
        heapq.heapreplace(lanes, (filled + lengths[row], lane))
    return [places[row] for row in range(len(lengths))], (len(lanes), max(lanes)[0])


def logits_of(model: Any, batch: dict[str, Any]) -> Tensor:
    """Of a packed or a padded batch."""
    if "owners" not in batch:
        return padded_logits(model, batch)

    with _keeping_first_tokens(model, batch["starts"]):
        if batch["bounds"]:
            return model(**batch["inputs"], bounds=batch["bounds"]).logits
        sees = (batch["owners"][:, :, None] == batch["owners"][:, None])[:, None]
        # Added to the scores, which every kind of attention understands.
        mask = torch.where(sees, 0.0, torch.finfo(torch.float16).min)
        return model(**batch["inputs"], attention_mask=mask).logits


def _keeping_first_tokens(model: Any, starts: Tensor) -> RemovableHandle:
    """Until the hook is removed, the model's own head finds each row's first token where it always does."""

    def firsts(states: Tensor) -> Tensor:
        return states.flatten(0, 1)[starts, None]

    def at_the_end(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = firsts(output.last_hidden_state)

    layers = getattr(model.base_model, "encoder", None) or model.base_model.transformer
    if model.config.model_type not in _LAID_OUT_AS_BERT:
        return layers.register_forward_hook(at_the_end)
    # After the last attention no token looks at another, which spares three quarters of that layer.
    return layers.layer[-1].attention.output.register_forward_pre_hook(
        lambda _, both: tuple(map(firsts, both))
    )


def packing_for(
    model: Any, dataset: TextDataset, padded: Collator, use_varlen: bool = False
) -> Packer | Collator:
    """Falls back to `padded` for a model that gives other logits when packed."""
    if not any(hasattr(model.base_model, name) for name in ("encoder", "transformer")):
        log.info("only encoders are packed, so rows are padded as with --no-pack")
        return padded
    embeddings = getattr(model.base_model, "embeddings", None)
    # RoBERTa and its kin count positions from after the padding token's id.
    packer = Packer(
        padded.padding[0], padded.has_segments, getattr(embeddings, "padding_idx", -1) + 1, use_varlen
    )
    # Short, of unlike lengths, and two in a lane.
    some = (dataset[place % len(dataset)] for place in range(_CHECKED_ROWS))
    rows = [
        (tokens[: _LANE_TOKENS // _CHECKED_ROWS - place], target)
        for place, (tokens, target) in enumerate(some)
    ]
    if model.config.model_type not in TAKE_READY_MASKS:
        # It may treat long rows in a way of its own, such as by a window.
        rows[0] = dataset[int(dataset.lengths.argmax())]
    with torch.no_grad(), evaluating(model):
        expected = logits_of(model, padded(rows))
        try:
            if use_varlen:
                from recipes.bert.varlen import NAME

                model.set_attn_implementation(NAME)
            found = logits_of(model, replace(packer, lanes=_CHECKED_ROWS // 2)(rows))
            error = (found - expected).abs().max() / expected.abs().max()
            fault = None if found.shape == expected.shape and error < 1e-4 else "its logits would change"
        except Exception as refusal:
            fault = f"it fails with {type(refusal).__name__}"
    if fault:
        log.warning("packing does not suit this model (%s), so rows are padded as with --no-pack", fault)
    return padded if fault else packer
