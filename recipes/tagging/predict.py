"""Uses a tagger: its scores, in training and for `samestep eval`; `samestep predict`; and the export."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from common.files import row_id
from common.formats.tagged import find_tagged
from common.formats.texts import Example, TextColumns
from common.runtime.runs import write_record
from common.serving.onnx import write_onnx
from common.settings import Machine
from common.text import plainly_named, predict_texts, prepare_export, sets_to_score, tagging
from common.training import Scores, by_class, precision_and_recall, require_texts, score_sets
from common.world import World
from recipes.tagging.config import EvalConfig, PredictConfig
from recipes.tagging.data import read_scored, require_same_names, stand_in
from recipes.tagging.model import Tagger


def score(tagger: Tagger, sentences: Sequence[Example], machine: Machine, world: World) -> Scores:
    """Scores whole entities as seqeval does, and single words."""
    scored = tagger.scores([sentence.texts for sentence in sentences], machine, world)
    numbers, rows = {tag: number for number, tag in enumerate(tagger.card.tags)}, list[dict[str, Any]]()
    for (line, words, label), scores in zip(sentences, scored, strict=True):
        tags, chances = tagger.card.decoder.tags(scores)
        row = {
            "line": line,
            "id": row_id(words, label),
            "words": words,
            "prediction": tags,
            "label": list(label),
        }
        # A sum, so that a long sentence does not hide a wrong tag. A tag that the model lacks has no loss.
        loss = -sum(float(scores[at, numbers[tag]]) for at, tag in enumerate(label) if tag in numbers)
        rows.append(row | {"confidence": round(float(chances.min(initial=1)), 4), "loss": loss})
    spans = tagger.card.decoder.spans
    truth, found = (
        {(n, *span): kind for n, row in enumerate(rows) for span, kind in spans(row[key]).items()}
        for key in ("label", "prediction")
    )
    right = len(truth.items() & found.items())
    metrics = precision_and_recall(right, len(found), len(truth)) if tagger.card.transitions else {}
    agree = [a == b for row in rows for a, b in zip(row["label"], row["prediction"], strict=True)]
    details = by_class(truth, found, lambda span: " ".join(rows[span[0]]["words"][span[1] : span[2]]))
    return Scores(metrics | {"accuracy": sum(agree) / len(agree)}, rows, details=details)


def evaluate(folder: Path | None, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder`, or else --model, on a file or a folder's dev and test files."""
    files = sets_to_score(plainly_named(find_tagged(config.data, config, config.cache_dir)))
    tagger = Tagger.load(folder) if folder else Tagger.as_it_is(config)
    if not folder:
        require_same_names(files.values(), config, tagger.card)
    as_trained = {name: its for name, its in vars(tagger.card.columns).items() if not getattr(config, name)}
    options = replace(config, **as_trained)
    sets = {name: read_scored(paths, options, tagger.card) for name, paths in files.items()}
    tagger.model.to(world.device)
    score_sets(sets, lambda sentences: score(tagger, sentences, config, world), config, world)


def predictor(
    folder: Path, config: PredictConfig, world: World
) -> Callable[[Sequence[str]], list[dict[str, Any]]]:
    """Returns a function from texts to their spans. `text[start:end]` is a span's own text."""
    tagger = Tagger.load(folder)
    pattern = tagging.BETWEEN_SPACES if config.pre_split else tagger.card.word_pattern
    tagger.model.to(world.device)

    def find_spans(texts: Sequence[str]) -> list[dict[str, Any]]:
        require_texts(texts)
        split = [tagging.split_words(text, pattern) for text in texts]
        scored = tagger.scores([[word for word, _ in words] for words in split], config, world)
        each = zip(texts, split, map(tagger.card.decoder.tags, scored), strict=True)
        return [tagger.card.decoder.row(text, words, *tags) for text, words, tags in each]

    return find_spans


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Finds the spans in each row of a table, or in each line of another file."""
    predict_texts(config, predictor(folder, config, world), world, TextColumns(["text"], []))


def to_onnx(folder: Path, out: Path) -> Path:
    """`samestep export`. Returns the script to add."""
    tagger = Tagger.load(folder)
    write_onnx(tagger.model, prepare_export(tagger, out), {0: "batch", 1: "length"}, out)
    card = msgspec.to_builtins(tagger.card) | {"stand_in": stand_in(tagger.tokenizer)}
    write_record(out / tagger.card.file_name, card)
    return Path(tagging.__file__)
