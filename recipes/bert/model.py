"""Loads and saves the encoder through transformers."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerBase,
)

from common.files import pretrained
from common.runtime.errors import InputError
from recipes.bert.labels import Labels
from recipes.bert.schema import Schema

log = logging.getLogger(__name__)

_HINT = "--model takes a name on the Hugging Face hub, or a folder that save_pretrained wrote"
TAKE_READY_MASKS = ("bert", "roberta", "xlm-roberta", "distilbert")
"""The kinds of model that take an attention mask of four dimensions as it is."""
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}


class Pretrained:
    """A model's name on the Hugging Face hub, or its folder."""

    def __init__(self, source: str | Path) -> None:
        self.source = str(source)
        with pretrained.loading(self.source, _HINT):
            self._offline = pretrained.is_at_hand(source)
            self._config = AutoConfig.from_pretrained(self.source, local_files_only=self._offline)
            self.tokenizer: PreTrainedTokenizerBase = pretrained.load_tokenizer(self.source)
        if self.tokenizer.pad_token_id is None:
            if self.tokenizer.eos_token is None:
                raise InputError(f"{source}'s tokenizer has neither a padding token nor an end token")
            # A decoder such as GPT-2 reads the last token that is not padding, and counts from the left.
            self.tokenizer.pad_token, self.tokenizer.padding_side = self.tokenizer.eos_token, "right"

    def identity(self) -> str:
        return pretrained.identity(self.source)

    def fitting_length(self, wanted: int) -> int:
        most = min(
            self.tokenizer.model_max_length,
            max(getattr(self._config, "max_position_embeddings", 0), 0) or wanted,
        )
        if wanted > most:
            log.warning(
                "%s takes at most %d tokens, so that replaces --max-length %d", self.source, most, wanted
            )
        if wanted <= (special := self.tokenizer.num_special_tokens_to_add(pair=True)):
            raise InputError(f"--max-length {wanted} leaves no room for text beside {special} special tokens")
        return int(min(wanted, most))

    def classifier(self, labels: Labels, dropout: float | None = None) -> Any:
        """The encoder with a head for these labels: its own if it has one for them, else a new one."""
        names = dict(enumerate(labels.names))
        # Each architecture has its own names for these.
        stated = self._config.to_dict() if dropout is not None else {}
        changes: dict[str, Any] = {name: dropout for name, rate in stated.items() if _is_dropout(name, rate)}
        if getattr(self._config, "pad_token_id", None) is None:
            changes["pad_token_id"] = self.tokenizer.pad_token_id
        with pretrained.loading(self.source, _HINT):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self.source,
                id2label=names,
                label2id={name: index for index, name in names.items()},
                problem_type=_PROBLEM_TYPES[labels.kind],
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                local_files_only=self._offline,
                **changes,
            )
        encoder = f"{model.base_model_prefix}."
        unloaded = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
        lacking = [name for name in unloaded if name.startswith(encoder) and "pooler" not in name]
        pretrained.require_weights(self.source, lacking)
        # A head of the right size for other labels would load without a word.
        if self._config.id2label != names and not unloaded:
            fresh = AutoModelForSequenceClassification.from_config(
                model.config, dtype=torch.float32
            ).state_dict()
            model.load_state_dict(
                {name: fresh[name] for name in fresh if not name.startswith(encoder)}, strict=False
            )
        return model.train()


def _is_dropout(name: str, value: object) -> bool:
    return ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float)


def padded_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    inputs = dict(batch["inputs"])
    if model.config.model_type in TAKE_READY_MASKS and model.config._attn_implementation == "sdpa":
        # Given rows by tokens, transformers waits for the GPU to say whether any is padding.
        inputs["attention_mask"] = inputs["attention_mask"][:, None, None].bool()
    return model(**inputs).logits


def save_model(folder: Path, model: Any, tokenizer: PreTrainedTokenizerBase, schema: Schema) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    schema.save(folder)
