"""Any causal model of transformers: its packed batches, its loss, and generation.

Models differ in how they take masks and positions, and in what they do to their logits, and some go wrong
without a word. So each fast path is tried on the model first, and has a plain one behind it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from common.runtime import InputError
from common.text.batches import IGNORED, Batch, Collator
from common.text.fused_loss import chunk_rows, fused_cross_entropy
from common.training import evaluating, padding_limit

log = logging.getLogger(__name__)

Piece = tuple[NDArray[Any], NDArray[Any]]
"""Tokens that see each other, and the target of each, which may be `IGNORED`."""
Pieces = list[Piece]
"""A row: one chat, or the parts of the documents that fill it."""


@dataclass(frozen=True)
class CausalCollator:
    """Lays the rows' pieces into lanes."""

    lanes: Collator
    keeps_rows: bool
    """Rows are full, so each is a lane, and all batches of so many rows have one shape."""

    def __call__(self, rows: Sequence[Pieces]) -> Batch:
        pieces = [piece for row in rows for piece in row]
        if not (self.keeps_rows and self.lanes.packs):
            batch = self.lanes([(ids[:, None], targets) for ids, targets in pieces])
            if not self.lanes.packs:  # No token of a causal model sees the padding after it.
                del batch["inputs"]["attention_mask"]
            if "targets_a_row" in batch:
                counts = [sum(int((targets != IGNORED).sum()) for _, targets in row) for row in rows]
                batch["targets_a_row"] = torch.tensor(counts)
            return batch
        lanes = np.zeros((3, len(rows), self.lanes.max_length), np.int64)
        lanes[2] = IGNORED
        for number, row in enumerate(rows):
            values = np.concatenate([[ids, np.arange(len(ids)), targets] for ids, targets in row], axis=1)
            lanes[:, number, : values.shape[1]] = values
        ids, positions, targets = torch.from_numpy(lanes)
        inputs, targets = {"input_ids": ids, "position_ids": positions}, targets.flatten()
        return {"inputs": inputs, "targets": targets, "is_real": targets != IGNORED}


def context_of(config: Any) -> int | None:
    """The most tokens that a model takes, if it has a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


class CausalModel:
    """`model` must still be on the CPU. It gets rows of up to `max_length` tokens."""

    def __init__(self, model: Any, max_length: int) -> None:
        self.model, self.max_length, config = model, max_length, model.config.get_text_config()
        self.context: int = context_of(model.config) or 2**31
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        # transformers makes a mask from the positions too, and knows the windows, but it waits for the GPU.
        self._makes_masks = config._attn_implementation == "sdpa" and all(
            not window or window >= max_length for window in windows
        )
        with torch.no_grad(), evaluating(model), torch.autocast("cpu", model.dtype, model.dtype.itemsize < 4):
            self.packs, self.fuses = self._try_fast_paths()
        if not self.packs:
            log.info("this model can't keep packed texts apart, so each is padded")
        if not self.fuses:
            log.info("this model's output layer is no plain product, so a pass holds all its logits")

    def _try_fast_paths(self) -> tuple[bool, bool]:
        model, config = self.model, self.model.config.get_text_config()
        own, one, other = (torch.arange(15).view(3, 5) * 7 + 5) % config.vocab_size
        ids = torch.stack([torch.cat(pair) for pair in ((own, one), (own, other), (one, own), (other, own))])
        plain = model(input_ids=ids[:2], use_cache=False).logits.float()

        def are_close(found: Tensor, expected: Tensor, has_other_shape: bool = False) -> bool:
            tolerance = 0.05 if has_other_shape and model.dtype.itemsize < 4 else 1e-4
            return bool((found - expected).abs().max() <= tolerance * expected.abs().max())

        if not are_close(plain[0, :5], plain[1, :5], has_other_shape=True):
            raise InputError(f"this {config.model_type} model looks at later tokens, so it is not causal")
        try:
            inputs = self._inputs({"input_ids": ids[2:], "position_ids": torch.arange(5).repeat(2, 2)})
            packed = model(**inputs).logits[:, 5:].float()
            packs = are_close(packed[0], packed[1]) and are_close(packed[0], plain[0, :5], True)
        except Exception:  # Each architecture fails in its own way.
            packs = False
        head = model.get_output_embeddings()
        # A cap hardly changes small logits, so trying would not show it.
        is_capped = any(value and "logit" in name and "cap" in name for name, value in vars(config).items())
        if type(head) is not nn.Linear or head.bias is not None or is_capped or model.base_model is model:
            return packs, False
        states = model.base_model(input_ids=ids[:2], use_cache=False)[0]
        return packs, states.shape[-1] == head.in_features and are_close(head(states).float(), plain)

    def collator(self, keeps_rows: bool, training_on: torch.device | None = None) -> CausalCollator:
        """On a GPU, training pads small micro-batches to a few shapes, for CUDA graphs."""
        lanes = Collator(0, None, self.max_length, per_token=True, first_position=0 if self.packs else None)
        if training_on:
            width = self.model.get_input_embeddings().embedding_dim
            lanes = replace(lanes, padding_limit=padding_limit(training_on, width))
        return CausalCollator(lanes, keeps_rows)

    def _inputs(self, given: dict[str, Tensor]) -> dict[str, Any]:
        if "position_ids" not in given or not self._makes_masks:
            return {**given, "use_cache": False}
        # A token sees as far back as its position says.
        places = torch.arange(given["position_ids"].shape[1], device=given["position_ids"].device)
        back = places[:, None] - places
        sees = (back >= 0) & (back <= given["position_ids"][:, :, None])
        return {**given, "attention_mask": sees[:, None], "use_cache": False}

    def _outputs(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """For each target, the last state, and the output layer's weight; or else the logits, and None."""
        head = self.model.get_output_embeddings()
        fuses = self.fuses and type(head) is nn.Linear  # It may have been given an adapter since.
        outputs = (self.model.base_model if fuses else self.model)(**self._inputs(batch["inputs"]))
        values = (outputs[0] if fuses else outputs.logits).flatten(0, 1)
        return values.index_select(
            0, batch["read"]
        ) if "read" in batch else values, head.weight if fuses else None

    def loss_sum(self, batch: Batch) -> Tensor:
        """The cross-entropy, summed over the batch's targets."""
        values, weight = self._outputs(batch)
        if weight is None:
            return functional.cross_entropy(values.float(), batch["targets"], reduction="sum")
        return _chunked_loss(values, weight, None, batch["targets"])

    @torch.no_grad()
    def row_losses(self, batch: Batch) -> list[tuple[float, int]]:
        """For scoring: that sum for each of the batch's rows, and the number of its targets."""
        values, weight = self._outputs(batch)
        rows = len(values) if weight is None else chunk_rows(weight)
        parts = []
        for some, targets in zip(values.split(rows), batch["targets"].split(rows), strict=True):
            logits = some if weight is None else functional.linear(some, weight)
            parts.append(functional.cross_entropy(logits.float(), targets, reduction="none"))
        sizes = batch["targets_a_row"].tolist() if "read" in batch else self.max_length
        losses, are_real = torch.cat(parts).cpu().double().split(sizes), batch["is_real"].cpu().split(sizes)
        return [(float(some.sum()), int(real.sum())) for some, real in zip(losses, are_real, strict=True)]

    def continued(
        self, prompts: Sequence[list[int]], most: int, stops: list[int], temperature: float
    ) -> list[list[int]]:
        """Up to `most` new tokens for each prompt. They end with one of `stops` if the model has ended them.

        A text that fills the model's `context` goes on from its later half.
        """
        contexts, written = [list(prompt) for prompt in prompts], [list[int]() for _ in prompts]
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        options = {"eos_token_id": stops, "pad_token_id": stops[0], "use_cache": True, **sampling}
        active, device = list(range(len(prompts))), self.model.get_input_embeddings().weight.device
        while active:
            for row in active:
                if len(contexts[row]) >= self.context:
                    del contexts[row][: -(self.context // 2)]
            width = max(len(contexts[row]) for row in active)
            ids = torch.tensor([[-1] * (width - len(contexts[row])) + contexts[row] for row in active]).to(
                device
            )
            room = min(self.context - width, most - len(written[active[0]]))
            inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
            outputs = self.model.generate(**inputs, max_new_tokens=room, **options)
            for row, new in zip(active, outputs[:, width:].tolist(), strict=True):
                end = next((place for place, token in enumerate(new, 1) if token in stops), len(new))
                contexts[row] += new[:end]
                written[row] += new[:end]
            active = [row for row in active if len(written[row]) < most and written[row][-1] not in stops]
        return written


# Compiled, the loss would hold all the logits.
_chunked_loss = torch.compiler.disable(fused_cross_entropy)
