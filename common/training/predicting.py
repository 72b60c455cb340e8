"""`samestep predict` on input of any size: it is read, predicted and written a piece at a time."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from common.files.results import Rows, rows_file
from common.runtime.errors import InputError
from common.runtime.waiting import working
from common.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

# Enough to find rows of like length for each batch, and to keep many ranks busy.
_ROWS_AT_ONCE = 16_384


def write_predictions(
    output: Path,
    inputs: Iterable[T],
    count: int,
    predict: Callable[[list[T]], Rows],
    world: World,
    as_text: bool = False,
) -> None:
    """Writes a row for each input. Every rank calls this, and the file appears only once it is whole.

    Args:
        output: A .csv or .tsv file, or else JSON Lines.
        inputs: The same on every rank.
        count: How many they are, for showing the progress.
        predict: Gives a row for each of some inputs, as a rule through `predict_rows`.
        world: Its rank 0 writes.
        as_text: Write only each row's "prediction", one on each line.
    """
    remaining, adders = iter(inputs), []
    with ExitStack() as file, working("predicting", count, "rows") as work:
        world.on_main(lambda: adders.append(file.enter_context(rows_file(output, as_text))))
        while some := list(islice(remaining, _ROWS_AT_ONCE)):
            world.on_main(partial(lambda rows: adders[0](rows), predict(some)))
            work.done += len(some)
        world.on_main(file.close)
    log.info("wrote %d predictions to %s", work.done, output)


def require_texts(inputs: Iterable[object]) -> None:
    """For a recipe's `predictor`, to which a program may hand anything."""
    for each in inputs:
        if not isinstance(each, str):
            raise InputError(f"the model takes texts, and not {each!r:.80}")
