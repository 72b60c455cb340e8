"""Hides some of each row's tokens, and scores the guesses at them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from common.settings import Machine
from common.training import Scores, predict_rows
from common.world import World

from .tokens import Collator, TextDataset, Tokens

HIDDEN_SHARE = 0.15


@dataclass(frozen=True)
class Masked:
    """Rows of (the tokens with some hidden, the tokens as they were)."""

    texts: TextDataset
    tokenizer: Any

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, row: int) -> tuple[Tokens, Tokens]:
        whole = self.texts[row][0]
        words = np.flatnonzero(~np.isin(whole[:, 0], self.tokenizer.all_special_ids))
        # The loader has seeded NumPy for this row, so it is masked alike on any rank, and anew in each epoch.
        hidden = np.random.permutation(words)[: max(1, round(HIDDEN_SHARE * len(words)))]
        shown = whole.copy()
        shown[hidden, 0] = self.tokenizer.mask_token_id
        return shown, whole

    def collate(self, rows: list[tuple[Tokens, Tokens]]) -> dict[str, Any]:
        pad = Collator(self.tokenizer)
        shown, whole = (
            pad([(tokens, np.zeros(0)) for tokens in side])["inputs"] for side in zip(*rows, strict=True)
        )
        return {
            "inputs": shown,
            "labels": whole["input_ids"].where(whole["input_ids"] != shown["input_ids"], -100),
        }


def count_hidden(batch: dict[str, Any]) -> int:
    return int((batch["labels"] >= 0).sum())


def loss_sum(model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
    logits = model(**batch["inputs"]).logits.float()
    return {"loss": cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")}


def guess(model: Any, batch: dict[str, Any]) -> list[tuple[list[int], list[int]]]:
    """For each row, the guessed and the true tokens."""
    rows = zip(model(**batch["inputs"]).logits.argmax(2), batch["labels"], strict=True)
    return [(guesses[labels >= 0].tolist(), labels[labels >= 0].tolist()) for guesses, labels in rows]


def score(model: Any, dataset: Masked, machine: Machine, world: World) -> Scores:
    rows = predict_rows(
        model, guess, dataset, machine, world, collate=dataset.collate, lengths=dataset.texts.lengths
    )
    right = [guessed == true for row in rows for guessed, true in zip(*row, strict=True)]
    words = dataset.tokenizer.convert_ids_to_tokens
    predictions = [{"prediction": words(guessed), "label": words(true)} for guessed, true in rows]
    return Scores({"accuracy": sum(right) / max(1, len(right))}, predictions)
