"""Generated data with the sizes of the real sets, for a machine without a network. It teaches nothing."""

import json
import string
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import tokenizers
import transformers
from PIL import Image

_PERCENTILES = (0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100)
# Measured: SST-2's word pieces, a WMT sample's English words, and LJSpeech's letters.
_SST2 = (1, 2, 4, 5, 6, 8, 11, 14, 18, 25, 31, 42, 64)
_WMT = (1, 10, 13, 16, 18, 21, 24, 27, 31, 38, 42, 48, 50)
_LJSPEECH = (13, 53, 70, 83, 93, 103, 113, 122, 132, 143, 152, 166, 188)
# And GSM8K's tokens, with the template's counted to the question.
_GSM8K_ASKED = (49, 66, 72, 77, 82, 86, 91, 97, 106, 119, 131, 159, 224)
_GSM8K_ANSWERED = (31, 65, 78, 90, 101, 114, 128, 144, 165, 195, 230, 297, 455)
_LETTERS_A_SECOND, _RATE = 15.2, 22_050

_chance = np.random.default_rng(0)


def _lengths(at_percentiles: tuple[int, ...], count: int) -> list[int]:
    return (
        np.interp(_chance.uniform(0, 100, count), _PERCENTILES, at_percentiles).round().astype(int).tolist()
    )


def _sentences(words: list[str], lengths: list[int]) -> list[str]:
    """A word's frequency falls with its rank, as in real text."""
    ranks = ((len(words) ** _chance.random(length)).astype(int) - 1 for length in lengths)
    return [" ".join(words[rank] for rank in some) for some in ranks]


def _letters(count: int) -> str:
    return "".join(_chance.choice([*string.ascii_lowercase], count))


def write_encoder(folder: Path, **sizes: Any) -> Path:
    """BERT-base with random weights."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = special + [f"w{number}" for number in range(30_522 - len(special))]
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(words)}).save_pretrained(
        folder
    )
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
    return folder


def write_decoder(folder: Path, **sizes: Any) -> Path:
    """SmolLM2-135M with random weights, and a token for each of the words that `write_chats` uses."""
    words = ["<end>", "<unknown>", *(f"w{number}" for number in range(49_150))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, words[1]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}<end> {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    options: dict[str, Any] = {"eos_token": words[0], "pad_token": words[0], "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    usual: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    usual |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    usual |= {"vocab_size": len(words), "tie_word_embeddings": True}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**usual | sizes)).save_pretrained(folder)
    return folder


def write_chats(path: Path, count: int) -> Path:
    words = [f"w{number}" for number in range(49_000)]
    sides = (_sentences(words, _lengths(lengths, count)) for lengths in (_GSM8K_ASKED, _GSM8K_ANSWERED))
    chats = (
        [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        for asked, answered in zip(*sides, strict=True)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def write_documents(path: Path, count: int) -> Path:
    """Of 50 to 1,500 words, with the words of `write_decoder`."""
    texts = _sentences([f"w{number}" for number in range(49_000)], _chance.integers(50, 1500, count).tolist())
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_reviews(path: Path, count: int) -> Path:
    texts = _sentences([f"w{number}" for number in range(30_000)], _lengths(_SST2, count))
    path.write_text("text,label\n" + "".join(f"{text},{row % 2}\n" for row, text in enumerate(texts)))
    return path


def write_parallel(folder: Path, count: int) -> Path:
    sources = _lengths(_WMT, count)
    targets = np.ceil(sources * _chance.uniform(0.8, 1.2, count)).astype(int).tolist()
    for language, lengths in {"en": sources, "de": targets}.items():
        words = [_letters(size) for size in _chance.integers(2, 10, count)]
        (folder / f"train.{language}").write_text("".join(f"{line}\n" for line in _sentences(words, lengths)))
    return folder


def write_speech(folder: Path, count: int) -> Path:
    (folder / "wavs").mkdir()
    lengths = _lengths(_LJSPEECH, count)
    for number, letters in enumerate(lengths):
        seconds = min(10.1, letters / _LETTERS_A_SECOND * _chance.uniform(0.9, 1.1))
        soundfile.write(folder / f"wavs/{number}.wav", _chance.normal(0, 0.1, int(seconds * _RATE)), _RATE)
    (folder / "metadata.csv").write_text("".join(f"{n}|{_letters(size)}\n" for n, size in enumerate(lengths)))
    return folder


def write_photos(folder: Path, count: int) -> Path:
    """Of 500 x 375 pixels and about 110 kB, as ImageNet's."""
    grain = _chance.integers(0, 30, (375, 500, 1), np.uint8)
    for number in range(count):
        coarse = Image.fromarray(_chance.integers(0, 225, (30, 40, 3), np.uint8))
        path = folder / "train" / str(number % 4) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(coarse.resize((500, 375))) + grain).save(path, quality=93)
    return folder
