"""The model and its tokenizer: new, pretrained or saved. All are transformers' own classes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

from common.files import ModelCard, account, pretrained
from common.runtime import InputError
from common.text.causal import context_of
from common.text.chat import PLAIN_TEMPLATE, ChatFormat
from recipes.lm.config import Config

_HINT = "Give the name of a causal language model on the Hugging Face hub, or a folder that holds one"
_USUAL_LENGTH = 2048


@dataclass(frozen=True)
class Card(ModelCard):
    """What `eval` and `predict` must know of a model's training."""

    file_name = "lm.json"

    max_length: int
    is_for_chats: bool
    columns: dict[str, str]
    """The flags that named a column."""


def new_model(config: Config, tokenizer: Any) -> Any:
    """Qwen3's design: rotary positions, RMSNorm, gated layers, QK-norm and tied embeddings."""
    sizes: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": config.width,
        # A gated layer has three matrices, so this gives it the weights of GPT-2's two.
        "intermediate_size": -(-8 * config.width // 96) * 32,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "head_dim": config.width // config.heads,
        "max_position_embeddings": config.max_length or _USUAL_LENGTH,
    }
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return Qwen3ForCausalLM(Qwen3Config(**sizes, **ends, tie_word_embeddings=True))


def load_tokenizer(source: str | Path, chat_template: str | None = "own") -> Any:
    with pretrained.loading(source, _HINT):
        tokenizer = pretrained.load_tokenizer(source)
    if tokenizer.eos_token is None:
        raise InputError(f"{source}'s tokenizer has no end token. {_HINT}.")
    if not tokenizer.is_fast:
        raise InputError(f"{source} has no tokenizer.json, which is needed to tell where each token lies")
    if chat_template == "plain":
        tokenizer.chat_template = PLAIN_TEMPLATE
    return tokenizer


def load_model(source: str | Path, tokenizer: Any, may_be_half: bool = False) -> Any:
    """On the CPU, in fp32; or if it `may_be_half` and was published in bf16, in that."""
    with pretrained.loading(source, _HINT):
        hub = pretrained.hub_options(source)
        published = AutoConfig.from_pretrained(source, **hub)
        if published.is_encoder_decoder:
            raise InputError(f"{source} has an encoder, so it is a model for the translation recipe")
        dtype = torch.bfloat16 if may_be_half and published.dtype == torch.bfloat16 else torch.float32
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, output_loading_info=True, **hub
        )
    model, report = loaded
    pretrained.require_weights(source, report["missing_keys"])
    if len(tokenizer) > (known := model.get_input_embeddings().num_embeddings):
        raise InputError(
            f"{source} has embeddings for {known} tokens, but its tokenizer has {len(tokenizer)}"
        )
    return model.train()


def fit_length(model: Any, wanted: int | None) -> int:
    """Returns --max-length or its default. A model with rotary positions may be stretched to it."""
    limit, config = context_of(model.config), model.config.get_text_config()
    if not (wanted and limit and wanted > limit):
        return wanted or min(limit or _USUAL_LENGTH, _USUAL_LENGTH)
    if not getattr(config, "rope_parameters", None):
        raise InputError(f"the model takes at most {limit} tokens, so --max-length can't be {wanted}")
    account.note(
        f"the model has seen at most {limit} tokens at a time, and now gets {wanted}", is_warning=True
    )
    config.max_position_embeddings = wanted
    return wanted


def stop_tokens(model: Any, tokenizer: Any, is_chat: bool) -> list[int]:
    """The tokens at which generation ends."""
    own = model.generation_config.eos_token_id
    ends = [tokenizer.convert_tokens_to_ids(ChatFormat(tokenizer).end)] if is_chat else []
    ends += [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return [token for token in dict.fromkeys(ends) if token is not None]
