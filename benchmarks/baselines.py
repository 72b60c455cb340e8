"""`samestep eval RECIPE --model NAME` beside transformers, seqeval and sacreBLEU, on published models.

`python -m benchmarks.baselines DATA [ROWS]` downloads about 1 GB, and fails if a prediction differs.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sacrebleu
import torch
import transformers
from seqeval.metrics import f1_score

from common.files import read_lines, read_text

_Outcome = tuple[list[Any], float]
"""The predictions, and their score."""


def ours(recipe: str, model: str, data: Path, metric: str, *flags: str) -> _Outcome:
    out = data.with_name(recipe)
    words = ["eval", recipe, "--model", model, "--data", str(data), "--out", str(out), *flags]
    subprocess.run([sys.executable, "-m", "common.cli", *words], check=True)
    found = [json.loads(line)["prediction"] for line in read_lines(out / "predictions.jsonl")]
    return found, json.loads((out / "results.json").read_bytes())["eval"][metric]


def sentiment(data: Path, count: int, scratch: Path) -> Iterator[_Outcome]:
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    lines = list(read_lines(data / "text/glue/SST-2/dev.tsv"))[: count + 1]
    (file := scratch / "dev.tsv").write_text("\n".join(lines), "utf-8")
    yield ours("bert", model, file, "accuracy", "--rename-classes", "NEGATIVE=0", "POSITIVE=1")

    texts, labels = zip(*(line.split("\t") for line in lines[1:]), strict=True)
    rows = transformers.pipeline("text-classification", model, device="cpu")(list(texts))
    found = [str(int(row["label"] == "POSITIVE")) for row in rows]
    yield found, sum(map(str.__eq__, found, labels)) / len(found)


def entities(data: Path, count: int, scratch: Path) -> Iterator[_Outcome]:
    name, types = "dslim/bert-base-NER", {"PER": "person", "LOC": "location", "ORG": "group", "MISC": "MISC"}
    sentences = read_text(data / "text/wnut17/emerging.dev.conll").split("\n\n")[:count]
    (file := scratch / "dev.conll").write_text("\n\n".join(sentences), "utf-8")
    yield ours("tagging", name, file, "f1", "--rename-classes", *map("=".join, types.items()))

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, found, truth = transformers.AutoModelForTokenClassification.from_pretrained(name), [], []
    for sentence in sentences:
        words, labels = zip(*(line.split("\t") for line in sentence.splitlines()), strict=True)
        inputs = tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(1).tolist()
        tags = [model.config.id2label[best[inputs.word_ids().index(n)]] for n in range(len(words))]
        found.append([tag[:2] + types.get(tag[2:], "") for tag in tags])
        truth.append(list(labels))
    yield found, f1_score(truth, found)


def translations(data: Path, count: int, scratch: Path) -> Iterator[_Outcome]:
    name, texts = "google-t5/t5-small", {}
    (folder := scratch / "pairs").mkdir()
    for language in ("en", "de"):
        texts[language] = list(read_lines(data / f"translation/multi30k/val.{language}.gz"))[:count]
        (folder / f"val.{language}").write_text("\n".join(texts[language]), "utf-8")
    yield ours("translation", name, folder, "bleu", "--src", "en", "--tgt", "de")

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    asked = [f"translate English to German: {text}" for text in texts["en"]]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    ids = model.generate(**tokenizer(asked, padding=True, return_tensors="pt"), num_beams=4, max_length=200)
    found = tokenizer.batch_decode(ids, skip_special_tokens=True)
    yield found, sacrebleu.corpus_bleu(found, [texts["de"]]).score


@torch.no_grad()
def main(data: Path, count: int = 40) -> None:
    differing = 0
    with tempfile.TemporaryDirectory() as scratch:
        for task in (sentiment, entities, translations):
            (found, score), (expected, theirs) = task(data, count, Path(scratch))
            differing += (others := sum(a != b for a, b in zip(found, expected, strict=True)))
            print(f"{task.__name__}: ours {score:.4f}, theirs {theirs:.4f}; {others} of {len(found)} differ")
    if differing:
        sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
