"""The text recipes' demo sets, generated from model-written, model-labelled phrases.

They show that training works, and are no benchmarks. Their dev sets use phrases, names or sentences that
training never sees.
"""

import csv
import random
from itertools import product
from pathlib import Path

import numpy as np

from common.data.order import Purpose, key, permute
from common.files import cached, digest_source
from common.runtime.atomic import write_json_lines

_PHRASES = {
    "delivery": [
        "where is the {} that I ordered",
        "my {} still has not arrived",
        "when will the {} be delivered",
        "the tracking page for my {} has not moved in days",
        "has the {} been shipped yet",
        "the courier never came with my {}",
        "I have waited two weeks for the {}",
        "how long until my {} gets here",
        "the parcel with the {} seems lost in the post",
    ],
    "damage": [
        "the {} arrived broken",
        "there is a crack in my new {}",
        "my {} stopped working after a day",
        "the {} came out of the box scratched",
        "a piece has snapped off the {}",
        "the {} is faulty",
        "something is wrong with the {}, it is bent",
        "my {} is falling apart already",
        "the {} has a big dent in its side",
    ],
    "billing": [
        "I was charged twice for the {}",
        "my card was declined when I paid for the {}",
        "the invoice for the {} shows the wrong amount",
        "can I pay for the {} in instalments",
        "I need a receipt for the {}",
        "the discount was not taken off the price of the {}",
        "why is there an extra fee on the {}",
        "you took too much money for my {}",
        "the payment for the {} will not go through",
    ],
    "cancel": [
        "please cancel my order for the {}",
        "I no longer want the {}",
        "I ordered the {} by mistake",
        "do not send the {} after all",
        "I have changed my mind about the {}",
        "take the {} off my order",
        "how do I call off the purchase of the {}",
        "stop my order, I do not need the {}",
        "I would like to withdraw my order of the {}",
    ],
    "stock": [
        "is the {} in stock",
        "when will the {} be available again",
        "do you sell the {} in blue",
        "the {} is sold out, will you get more",
        "does your shop carry a larger {}",
        "tell me when the {} is back on the shelves",
        "how many of the {} do you have left",
        "can I still buy the {} anywhere",
        "will you restock the {} soon",
    ],
    "praise": [
        "I love my new {}",
        "the {} is even better than I hoped",
        "what a wonderful {}",
        "I am very happy with the {}",
        "the {} works perfectly",
        "five stars for this {}",
        "the best {} that I have ever owned",
        "I am delighted with the {}",
        "this {} is excellent value",
    ],
}
_THINGS = ["kettle", "lamp", "bicycle", "keyboard", "chair", "camera", "suitcase", "blender", "watch", "tent"]
_FRAMES = ["{}.", "Hello, {}.", "Good morning, {}.", "Dear team, {}. Regards.", "Hi there, {}. Thanks."]
_TRAIN_PHRASES = 7
_ROWS_PER_PHRASE = 20

_PATTERNS = [
    "We flew to PLACE with FIRM last week .",
    "FIRM has a new office in PLACE .",
    "Is PLACE on the way ? FIRM sells tickets .",
    "The train from PLACE was late , so I missed my FIRM flight .",
    "My sister left FIRM and moved to PLACE .",
    "PLACE was lovely , but FIRM lost our bags .",
]
_PLACES = (
    "Oslo,New York,Lima,Cape Town,Kyoto,San Diego,Nairobi,Buenos Aires,Vienna,Hong Kong,Cairo,Los Angeles"
)
_FIRMS = "Lufthansa,Air Canada,Qantas,British Airways,Ryanair,Delta,Emirates,Singapore Airlines,Finnair"

# Each entry is an English word and its German, with a noun's article between them.
_DAYS = "Monday/Montag Tuesday/Dienstag Wednesday/Mittwoch Thursday/Donnerstag Friday/Freitag"
_PEOPLE = (
    "baker/der/Bäcker farmer/der/Bauer king/der/König neighbour/der/Nachbar queen/die/Königin"
    " aunt/die/Tante sister/die/Schwester child/das/Kind girl/das/Mädchen"
)
_ADJECTIVES = "old/alte young/junge tired/müde clever/kluge happy/fröhliche rich/reiche"
_VERBS = "bought/gekauft found/gefunden sold/verkauft counted/gezählt painted/gemalt lost/verloren"
_GOODS = "apples/Äpfel books/Bücher chairs/Stühle eggs/Eier flowers/Blumen keys/Schlüssel cups/Tassen"
_UNITS = "one/ein two/zwei three/drei four/vier five/fünf six/sechs seven/sieben eight/acht nine/neun"
_TENS = "twenty/zwanzig thirty/dreißig forty/vierzig fifty/fünfzig sixty/sechzig"
_SENTENCES = {"train": 6000, "val": 200, "test": 200}


def shop_messages(cache_dir: Path | None) -> Path:
    """Returns a folder of messages to a shop, in six classes."""
    return cached(cache_dir, "bert-demo", digest_source(__name__), _write_messages)


def travel_notes(cache_dir: Path | None) -> Path:
    """Returns a folder of sentences in which places and firms are tagged."""
    return cached(cache_dir, "tagging-demo", digest_source(__name__), _write_notes)


def bilingual_sentences(cache_dir: Path | None) -> Path:
    """Returns a folder of English and German, which has another word order, and says numbers backwards."""
    return cached(cache_dir, "translation-demo", digest_source(__name__), _write_sentences)


def language_lessons(cache_dir: Path | None, as_chats: bool) -> Path:
    """Returns a table of English sentences with their German: as short documents, or as requests."""
    folder = cached(cache_dir, "lm-demo", digest_source(__name__), _write_lessons)
    return folder / ("requests.jsonl" if as_chats else "lessons.jsonl")


def _write_lessons(folder: Path) -> None:
    generator = random.Random(0)
    pairs = [_sentence(generator) for _ in range(3000)]
    write_json_lines(
        folder / "lessons.jsonl", [{"text": f"{english}\n{german}"} for english, german in pairs]
    )
    requests = [{"prompt": f"In German: {english}", "completion": german} for english, german in pairs[:160]]
    write_json_lines(folder / "requests.jsonl", requests)


def _write_messages(folder: Path) -> None:
    settings = list(product(_THINGS, _FRAMES))
    rows: dict[str, list[tuple[str, str]]] = {"train": [], "dev": []}
    for number, (label, phrases) in enumerate(_PHRASES.items()):
        for index, phrase in enumerate(phrases):
            split = "train" if index < _TRAIN_PHRASES else "dev"
            seed = key(0, Purpose.SPLIT, number, index)
            for choice in permute(np.arange(_ROWS_PER_PHRASE), len(settings), seed):
                thing, frame = settings[choice]
                rows[split].append((frame.format(phrase.format(thing)), label))
    for name, content in rows.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *content])


def _write_notes(folder: Path) -> None:
    for split, part in {"train": slice(-3), "dev": slice(-3, None)}.items():
        rows = []
        for pattern, place, firm in product(_PATTERNS, _PLACES.split(",")[part], _FIRMS.split(",")[part]):
            words, tags = list[str](), list[str]()
            for slot in pattern.split():
                name = {"PLACE": place, "FIRM": firm}.get(slot, "").split()
                words += name or [slot]
                tags += [f"B-{slot}", *[f"I-{slot}"] * (len(name) - 1)] if name else ["O"]
            rows.append({"tokens": words, "tags": tags})
        write_json_lines(folder / f"{split}.jsonl", rows)


def _write_sentences(folder: Path) -> None:
    generator, german = random.Random(0), dict[str, str]()
    while len(german) < sum(_SENTENCES.values()):
        german.update([_sentence(generator)])
    # Each sentence is handed out once, so no scored one has been trained on.
    for split, size in _SENTENCES.items():
        pairs = [german.popitem() for _ in range(size)]
        for side, language in enumerate(("en", "de")):
            text = "".join(f"{pair[side]}\n" for pair in pairs)
            (folder / f"{split}.{language}").write_text(text, encoding="utf-8")


def _sentence(generator: random.Random) -> tuple[str, str]:
    lists = (_DAYS, _PEOPLE, _ADJECTIVES, _VERBS, _GOODS, _UNITS, _TENS)
    day, person, adjective, verb, thing, unit, ten = (
        generator.choice(each.split()).split("/") for each in lists
    )
    english = f"the {adjective[0]} {person[0]} {verb[0]} {ten[0]}-{unit[0]} {thing[0]}"
    subject, rest = f"{person[1]} {adjective[1]} {person[2]}", f"{unit[1]}und{ten[1]} {thing[1]} {verb[1]}"
    if generator.random() < 0.5:
        return f"On {day[0]} {english}.", f"Am {day[1]} hat {subject} {rest}."
    return f"T{english[1:]} on {day[0]}.", f"D{subject[1:]} hat am {day[1]} {rest}."
