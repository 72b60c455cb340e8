"""`samestep eval` and `samestep predict`: a saved translator on other text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from common.files.hub_data import on_disk
from common.runtime.errors import InputError
from common.runtime.waiting import counted
from common.training import report_scores, write_predictions
from common.training.predicting import require_texts
from common.world import World
from recipes.translation.card import Card
from recipes.translation.config import Direction, EvalConfig, PredictConfig, Search
from recipes.translation.formats.pairs import is_table, sentences_in
from recipes.translation.formats.splits import find_sets
from recipes.translation.model import Translator, saved_translator
from recipes.translation.scoring import score
from recipes.translation.search import translate


def evaluate(folder: Path, config: EvalConfig, world: World) -> None:
    """Scores the model saved in `folder` on one table, or on a folder's validation and test sets."""
    config = replace(config, data=on_disk(config.data, config.cache_dir))
    directions = config.directions(Card.load(folder).directions)
    # A lone table counts as training data, but here it is what is to be scored.
    named = config.val_files or config.test_files
    splits = ("train",) if config.data.is_file() and not named else ("val", "test")
    sets = [
        pairs
        for split in splits
        for pairs in find_sets(config.data, split, directions, config, config.encoding)
    ]
    if not sets:
        raise InputError(
            f"{config.data} has no val or test files. Name some with --test-files SOURCE TARGET."
        )
    translator = _load(folder, config, world)
    scores = {pairs.name.replace("train", "eval"): score(translator, pairs, config, world) for pairs in sets}
    world.on_main(lambda: report_scores(scores, config.out))


def predictor(
    folder: Path, config: PredictConfig, world: World
) -> Callable[[Sequence[str]], list[dict[str, str]]]:
    """A function from sources to their translations."""
    return _translating(folder, _chosen_direction(folder, config), config, world)


def _chosen_direction(folder: Path, config: PredictConfig) -> Direction:
    card = Card.load(folder)
    direction, *others = config.directions(card.directions)
    if len({card.prefix(each) for each in (direction, *others)}) > 1 or (others and card.codes):
        raise InputError(f"the model translates {card.described}. Choose one with --tgt and --src.")
    return direction


def _translating(
    folder: Path, direction: Direction, config: PredictConfig, world: World
) -> Callable[[Sequence[str]], list[dict[str, str]]]:
    translator = _load(folder, config, world)

    def translated(lines: Sequence[str]) -> list[dict[str, str]]:
        require_texts(lines)
        found = translate(translator, lines, direction, config, world)
        return [{"source": line, "prediction": guess} for line, guess in zip(lines, found, strict=True)]

    return translated


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Translates each line of a text file, into as many lines or into a table."""
    direction = _chosen_direction(folder, config)
    if is_table(config.input):
        raise InputError(
            f"{config.input} is a table, but --input takes a text file with a source on each line"
        )
    # A first reading finds any fault before the long work.
    count = sum(
        1 for _ in counted(sentences_in(config.input, config.encoding), f"reading {config.input.name}")
    )
    translated = _translating(folder, direction, config, world)
    as_text = config.output.suffix.lower() not in (".jsonl", ".csv", ".tsv")
    write_predictions(
        config.output, sentences_in(config.input, config.encoding), count, translated, world, as_text
    )


def _load(folder: Path, search: Search, world: World) -> Translator:
    translator = saved_translator(folder, search)
    translator.model.to(world.device)
    return translator
