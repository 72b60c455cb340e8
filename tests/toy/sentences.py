"""Parallel text in made-up languages that translate word for word."""

import random

WORDS = {
    "en": ["red", "cat", "sees", "big", "dog", "runs"],
    "de": ["röt", "Katze", "sieht", "groß", "Hund", "läuft"],
    "ru": ["красный", "кот", "видит", "большой", "пёс", "бежит"],
}


def sentences(language, count, seed):
    generator = random.Random(seed)
    chosen = [sorted(generator.sample(range(6), generator.randint(2, 5))) for _ in range(count)]
    return [" ".join(WORDS[language][word] for word in words) for words in chosen]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_parallel(folder, train=200, val=11):
    for seed, (split, count) in enumerate({"train": train, "val": val, "test2016": 7}.items()):
        for language in WORDS:
            write_lines(folder / f"{split}.{language}", sentences(language, count, seed))
    return folder
