"""`samestep eval` and `samestep predict`: a saved tagger on other data, or on raw text."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from common.files.lines import Lines
from common.files.results import Rows, after_columns
from common.files.tables import TableStream, open_table, table_format
from common.runtime.errors import InputError
from common.training import report_scores, write_predictions
from common.training.predicting import require_texts
from common.world import World
from recipes.tagging.config import Columns, EvalConfig, PredictConfig
from recipes.tagging.data import check_tags
from recipes.tagging.formats.sentences import find_files, read_sentences
from recipes.tagging.model import Tagger
from recipes.tagging.scoring import score, tag_words

_WORDS = Split(
    Regex(
        r"https?://\S*[\w/]"
        r"|[\w.+-]{1,64}@\w[\w.-]*\w|\d+(?:[.,:]\d+)+"
        # Treebanks make words of these endings.
        r"|(?i:[a-z]{1,6}(?=n['\u2019]t\b)|n['\u2019]t\b|['\u2019](?:s|m|d|re|ve|ll)\b)"
        # Chinese and Japanese are tagged character by character.
        r"|[@#]?[\w&&[^\p{Han}\p{Hiragana}\p{Katakana}]]+"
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
    columns = Columns(
        **{name: getattr(config, name) or value for name, value in vars(tagger.card.columns).items()}
    )
    for name, path in files.items():
        check_tags(sentences := list(read_sentences(path, columns, config.encoding)), tagger.card, path)
        scores[name] = score(tagger, sentences, config, world)
    world.on_main(lambda: report_scores(scores, config.out))


def predictor(
    folder: Path, config: PredictConfig, world: World
) -> Callable[[Sequence[str]], list[dict[str, Any]]]:
    """A function from texts to their spans. `text[start:end]` is a span's own text."""
    tagger = Tagger.load(folder)
    tagger.model.to(world.device)

    def find_spans(texts: Sequence[str]) -> list[dict[str, Any]]:
        require_texts(texts)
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
    """Finds the spans in each line of a text file, or in each row of a table."""
    table = None
    if table_format(config.input):
        table = open_table(
            config.input, [config.text_column, "text"], encoding=config.encoding, keep_all=True
        )
    # A first reading finds any fault before the long work.
    if not (count := sum(1 for _ in _texts(table, config))):
        raise InputError(f"{config.input} has no lines")
    find_spans = predictor(folder, config, world)
    cells = (cells for _, cells in (table.rows() if table else ()))

    def tagged(some: list[tuple[int, str]]) -> Rows:
        lines, texts = zip(*some, strict=True)
        rows = [{"line": line, **row} for line, row in zip(lines, find_spans(texts), strict=True)]
        return after_columns(rows, table.sample.headings, cells) if table and config.keep_columns else rows

    write_predictions(config.output, _texts(table, config), count, tagged, world)


def _texts(table: TableStream | None, config: PredictConfig) -> Iterator[tuple[int, str]]:
    """Each text, with its line."""
    if not table:
        yield from enumerate(Lines(config.input, config.encoding), 1)
        return
    column = table.sample.index(config.text_column)
    for line, cells in table.rows():
        if isinstance(text := cells[column], list | dict | bytes):
            raise InputError(f"{config.input}, {table.sample.unit} {line}: the text is not a string")
        yield line, "" if text is None else str(text).encode(errors="replace").decode()
