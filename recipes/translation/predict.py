"""`samestep eval` and `samestep predict`: a saved translator on other text."""

import logging
from dataclasses import replace
from pathlib import Path

from common.files.atomic import write_text
from common.files.hub_data import on_disk
from common.files.lines import read_lines
from common.files.results import write_rows
from common.files.tables import table_format
from common.runtime.errors import InputError
from common.training import report_scores
from common.world import World
from recipes.translation.card import Card
from recipes.translation.config import EvalConfig, PredictConfig, Search
from recipes.translation.formats.splits import find_sets
from recipes.translation.model import Translator, load
from recipes.translation.scoring import score
from recipes.translation.search import translate

log = logging.getLogger(__name__)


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


def predict(folder: Path, config: PredictConfig, world: World) -> None:
    """Translates each line of a text file, into as many lines or into a table."""
    card = Card.load(folder)
    directions = config.directions(card.directions)
    if len({card.prefix(direction) for direction in directions}) > 1:
        raise InputError(f"the model translates {card.described}. Choose one with --tgt and --src.")
    if table_format(config.input):
        raise InputError(
            f"{config.input} is a table, but --input takes a text file with a source on each line"
        )
    lines = list(read_lines(config.input, config.encoding))
    found = translate(_load(folder, config, world), lines, directions[0], config, world)
    if found and config.output.suffix.lower() in (".jsonl", ".csv", ".tsv"):
        rows = [{"source": line, "prediction": guess} for line, guess in zip(lines, found, strict=True)]
        world.on_main(lambda: write_rows(config.output, rows))
    else:
        world.on_main(lambda: write_text(config.output, "".join(f"{line}\n" for line in found)))
    log.info("wrote %d lines to %s", len(found), config.output)


def _load(folder: Path, search: Search, world: World) -> Translator:
    model, tokenizer = load(folder)
    return Translator(model.to(world.device), tokenizer, Card.load(folder).searching(search))
