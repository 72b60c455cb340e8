"""Small random translators of the pretrained kinds, with transformers' real tokenizer classes."""

import io
import json
from importlib import import_module

import sentencepiece
import torch
import transformers

from toy.sentences import WORDS, sentences

KINDS = {
    "mbart": {"en": "en_XX", "de": "de_DE", "ru": "ru_RU"},
    "mbart50": {"en": "en_XX", "de": "de_DE", "ru": "ru_RU"},
    "nllb": {"en": "eng_Latn", "de": "deu_Latn", "ru": "rus_Cyrl"},
    "m2m100": {"en": "en", "de": "de", "ru": "ru"},
}
"""Each with the codes that its published checkpoints have."""
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
WHOLE_WORDS = [f"▁{word}" for words in WORDS.values() for word in words]


def tokenizer_of(kind, folder):
    if kind == "nllb":
        letters = sorted({letter for word in WHOLE_WORDS for letter in word})
        merges = list(dict.fromkeys((w[:n], w[n]) for w in WHOLE_WORDS for n in range(1, len(w))))
        tokens = [*SPECIAL, *letters, *map("".join, merges)]
        return transformers.NllbTokenizer(vocab={t: n for n, t in enumerate(tokens)}, merges=merges)
    if kind == "m2m100":
        texts = (text for language in WORDS for text in sentences(language, 50, 0))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts,
            model_writer=(model := io.BytesIO()),
            model_type="word",
            vocab_size=21,
            minloglevel=2,
        )
        (folder / "pieces").write_bytes(model.getvalue())
        (folder / "words").write_text(json.dumps({t: n for n, t in enumerate(SPECIAL + WHOLE_WORDS)}))
        return transformers.M2M100Tokenizer(str(folder / "words"), str(folder / "pieces"))
    if kind in ("t5", "mt5"):
        tokens = ["<pad>", "</s>", "<unk>", "▁", *WHOLE_WORDS[:12]]  # No Russian.
        return transformers.T5Tokenizer(vocab=[(token, -1.0) for token in tokens], extra_ids=0)
    codes = import_module(f"transformers.models.{kind}.tokenization_{kind}").FAIRSEQ_LANGUAGE_CODES
    vocabulary = [(token, -1.0) for token in [*SPECIAL, "▁", *WHOLE_WORDS, *codes, "<mask>"]]
    return (transformers.MBartTokenizer if kind == "mbart" else transformers.MBart50Tokenizer)(
        vocab=vocabulary
    )


def write_translator(kind, folder, **changes):
    folder.mkdir(parents=True)
    tokenizer = tokenizer_of(kind, folder)
    if kind in ("t5", "mt5"):
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        # As in the published ones, the embedding has rows that no token uses.
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer) + 5, decoder_start_token_id=0, **sizes
        )
    else:
        halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 64, "layerdrop": 0.0}
        sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
        config = (transformers.MBartConfig if "mbart" in kind else transformers.M2M100Config)(
            vocab_size=len(tokenizer) + 108 * (kind == "m2m100"),
            d_model=32,
            max_position_embeddings=64,
            init_std=0.15,
            scale_embedding=True,
            decoder_start_token_id=None if kind == "mbart" else 2,
            **sizes | changes,
        )
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
