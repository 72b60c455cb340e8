"""A tiny untrained BERT, and texts whose label it can learn in a few steps."""

import csv
import random
import string

import torch
from transformers import BertConfig, BertModel, BertTokenizer

COLOURS = ["blue", "green", "red"]
FILLERS = ["the", "a", "very", "small", "old", "house", "cat", "is", "was", "here"]


def write_encoder(folder, **changes):
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLOURS, *FILLERS, *letters, *string.punctuation]
    words = list(dict.fromkeys(words + [f"##{letter}" for letter in letters]))
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    # With the usual tiny weights, so narrow a model often settles for fewer features than there are labels.
    sizes["initializer_range"] = 0.15
    sizes |= changes
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=128, **sizes)).save_pretrained(folder)
    return folder


def sentence(chance, *colours):
    words = [*chance.choices(FILLERS, k=chance.randint(1, 6)), *colours]
    return " ".join(chance.sample(words, len(words)))


def colour_rows(count, seed=0):
    chance = random.Random(seed)
    return [(sentence(chance, COLOURS[row % 3]), COLOURS[row % 3]) for row in range(count)]


def write_csv(path, rows, header=("text", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows] if header else rows)
    return path


def write_colours(folder, train=120, dev=31):
    write_csv(folder / "train.csv", colour_rows(train))
    write_csv(folder / "dev.csv", colour_rows(dev, seed=1))
    return folder


def tagged_rows(count, seed=0, longest=6):
    """A colour is an entity of its own kind, and "very" before it belongs to it."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        rows.append([])
        for word in chance.choices(["the", "old", "cat", "xyz", *COLOURS], k=chance.randint(1, longest)):
            if word not in COLOURS:
                rows[-1].append((word, "O"))
            elif word == "red":
                rows[-1] += [("very", "B-WARM"), (word, "I-WARM")]
            else:
                rows[-1].append((word, "B-COLD"))
    return rows


def write_conll(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join("".join(f"{word}\t{tag}\n" for word, tag in row) for row in rows), "utf-8")
    return path


def write_tagged(folder):
    for seed, (split, count) in enumerate({"train": 120, "dev": 31, "test": 9}.items()):
        write_conll(folder / f"{split}.conll", tagged_rows(count, seed))
    return folder
