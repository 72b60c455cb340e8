"""`samestep eval` and `samestep predict`: a saved tagger on other data, or on raw text."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from common.files.lines import Lines
from common.files.tables import open_table, table_format
from common.runtime.errors import InputError
from common.training import report_scores, write_predictions
from common.world import World
from recipes.tagging.config import EvalConfig, PredictConfig
from recipes.tagging.data import check_tags
from recipes.tagging.formats.sentences import find_files, read_sentences
from recipes.tagging.model import Tagger
from recipes.tagging.scoring import score, tag_words

_WORDS = Split(
    Regex(
        r"https?://\S*[\w/]"
        r"|['\u2019](?:s|m|d|re|ve|ll)\b"  # Treebanks make words of these endings.
        # Chinese and Japanese are tagged character by character.
        r"|[@#]?[\w&&[^\p{Han}\p{Hiragana}\p{Katakana}]]+(?:[.,:]\d+)*"
        r"|(?=\S)\X"
    ),
    "removed",
    invert=True,
)


def evaluate(folder: Path, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder` on one file, or on a folder's dev and test files."""
    files = find_files(config.data)
    files = (
        {n: path for n, path in files.items() if n != "train"}
        if config.data.is_dir()
        else {"eval": config.data}
    )
    if not files:
        raise InputError(f"{config.data} has no file with dev or test in its name. To use one file, name it.")
    tagger, scores = Tagger.load(folder), {}
    tagger.model.to(world.device)
    for name, path in files.items():
        check_tags(sentences := list(read_sentences(path, config, config.encoding)), tagger.card, path)
        scores[name] = score(tagger, sentences, config, world)
    world.on_main(lambda: report_scores(scores, config.out))


def predictor(
    folder: Path, config: PredictConfig, world: World
) -> Callable[[Sequence[str]], list[dict[str, Any]]]:
    """A function from texts to their spans. `text[start:end]` is a span's own text."""
    tagger = Tagger.load(folder)
    tagger.model.to(world.device)

    def find_spans(texts: Sequence[str]) -> list[dict[str, Any]]:
        split = [_WORDS.pre_tokenize_str(text.encode(errors="replace").decode()) for text in texts]
        tagged = tag_words(tagger, [[word for word, _ in words] for words in split], config, world)
        rows = []
        for text, words, (tags, probabilities) in zip(texts, split, tagged, strict=True):
            spans = []
            for (first, after), kind in tagger.card.spans(tags).items():
                start, end = words[first][1][0], words[after - 1][1][1]
                confidence = round(float(probabilities[first:after].min()), 4)
                spans.append({"type": kind, "start": start, "end": end, "text": text[start:end]})
                spans[-1]["confidence"] = confidence
            rows.append({"text": text, "prediction": spans})
        return rows

    return find_spans


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    # A first reading finds any fault before the long work.
    if not (count := sum(1 for _ in _texts(config))):
        raise InputError(f"{config.input} has no lines")
    find_spans = predictor(folder, config, world)

    def tagged(some: list[tuple[int, str]]) -> list[dict[str, Any]]:
        lines, texts = zip(*some, strict=True)
        return [{"line": line, **row} for line, row in zip(lines, find_spans(texts), strict=True)]

    write_predictions(config.output, _texts(config), count, tagged, world)


def _texts(config: PredictConfig) -> Iterator[tuple[int, str]]:
    """Each text, with its line."""
    if not table_format(config.input):
        yield from enumerate(Lines(config.input, config.encoding), 1)
        return
    stream = open_table(config.input, [config.text_column, "text"], encoding=config.encoding, keep_all=True)
    column = stream.sample.index(config.text_column)
    for line, cells in stream.rows():
        if isinstance(text := cells[column], list | dict | bytes):
            raise InputError(f"{config.input}, {stream.sample.unit} {line}: the text is not a string")
        yield line, "" if text is None else str(text).encode(errors="replace").decode()
