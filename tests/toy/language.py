"""Documents and chats about the tests' colours and animals, and tiny causal models of several families."""

import json
import random

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMALL = ["--layers", 2, "--width", 16, "--heads", 2, "--vocab-size", 280]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_WORDS = ("red", "blue", "grün", "dog", "cat", "猫", "runs", "sleeps")


def sentences(count, seed=0, most=12):
    chance = random.Random(seed)
    return [" ".join(chance.choices(_WORDS, k=chance.randint(2, most))) for _ in range(count)]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def write_documents(folder):
    for seed, (split, count) in enumerate({"train": 60, "val": 3}.items()):
        write_lines(folder / f"{split}.jsonl", [{"text": text} for text in sentences(count, seed)])
    return folder


def write_chats(folder):
    """Every third has two answers. An answer is its question's first word."""
    for seed, (split, count) in enumerate({"train": 40, "val": 3}.items()):
        pairs = [(text, text.split()[0]) for text in sentences(count, seed, most=5)]
        chats = [chat(*pair, *pairs[n - 1] * (n % 3 == 0)) for n, pair in enumerate(pairs)]
        write_lines(folder / f"{split}.jsonl", [{"messages": each} for each in chats])
    return folder


def byte_tokenizer(template=CHATML, adds_start=False, special=("<|im_start|>", "<|im_end|>")):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    if adds_start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def new_decoder(family="llama", **changes):
    sizes = {"vocab_size": 260, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
    if family != "mamba":
        sizes |= {"num_attention_heads": 2}
    if family not in ("gpt2", "bloom", "mamba"):
        sizes |= {"num_key_value_heads": 1, "intermediate_size": 24, "head_dim": 8}
    ends = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | ends | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def write_decoder(folder, family="llama", **tokenizer):
    new_decoder(family).save_pretrained(folder)
    byte_tokenizer(**tokenizer).save_pretrained(folder)
    return folder
