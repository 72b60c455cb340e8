"""A text classifier or tagger as ONNX, with its tokenizer."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from common.serving.onnx import write_onnx
from common.text.encoder import save_tokenizer


def made_up_texts(tokenizer: Any, lengths: list[int]) -> list[str]:
    """Of about so many tokens each. To check an export, any text does that the vocabulary can spell."""
    chance = random.Random(len(lengths))
    ordinary = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    return [" ".join(tokenizer.decode([n]).strip() for n in chance.choices(ordinary, k=k)) for k in lengths]


def encoder_to_onnx(
    model: Any, tokenizer: Any, max_length: int, out: Path, takes_pairs: bool = False
) -> None:
    """The batch and the length are free. tokenizer.json pads and cuts as the run does, with no settings."""
    save_tokenizer(tokenizer, max_length, out)
    model.config.save_pretrained(out)
    if (path := out / "tokenizer.json").exists():
        alone = Tokenizer.from_file(str(path))
        alone.enable_truncation(max_length, direction=tokenizer.truncation_side)
        alone.enable_padding(
            direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
        )
        alone.save(str(path))

    def batch(*lengths: int) -> dict[str, torch.Tensor]:
        texts = made_up_texts(tokenizer, list(lengths))
        sides = [texts, texts[::-1]] if takes_pairs else [texts]
        options = {"padding": True, "truncation": True, "max_length": max_length, "return_tensors": "pt"}
        return dict(tokenizer(*sides, **options, return_attention_mask=True))

    model.config.use_cache = False
    batches = [batch(2, 4, 1), batch(3), batch(2 * max_length, 1, 9, 20, 5)]
    write_onnx(model, batches, {0: "batch", 1: "length"}, out)
