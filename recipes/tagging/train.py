"""Fine-tunes an encoder to tag words: `launch/train.sh tagging --data wnut17`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from common.cli import train_as_script
from common.files import Ragged
from common.text import Encoder, count_targets, use_cpu_dropout
from common.training import (
    Marked,
    Objective,
    Task,
    Validation,
    choose_metric,
    seed_weights,
    show_mistakes,
    train,
)
from common.world import World
from recipes.tagging.config import Config
from recipes.tagging.data import Card, Windows, load_corpus
from recipes.tagging.model import Tagger, loss_sum
from recipes.tagging.predict import score


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    encoder = Encoder.of_run(config.model, config, world)
    corpus, card = load_corpus(config, encoder.tokenizer, encoder.fitting_length(config.max_length))
    windows = Ragged(corpus.folder / "windows")
    dataset = Windows(windows, corpus.train)
    metrics = ("f1", "precision", "recall", "accuracy") if card.transitions else ("accuracy",)
    metric = choose_metric(config.metric, metrics[0], metrics)

    seed_weights(config.seed)
    tagger = Tagger(encoder, card, config.dropout, config.pack)
    unused = encoder.unused | corpus.unused
    if config.tag_names and set(config.tag_names).isdisjoint(card.tags):
        unused["tag_names"] = "the tags are not numbers"
    if world.device.type == "cpu" and not config.compile:
        use_cpu_dropout(tagger.model)

    def describe(row: int) -> list[str]:
        tokens = encoder.tokenizer.convert_ids_to_tokens(windows[row][:, 0].tolist())
        return [marked(tokens, [card.tags[number] if number >= 0 else "O" for number in windows[row][:, 1]])]

    task = Task(
        recipe=__package__,
        inputs=corpus.digests | {"the model (--model or --init-from)": encoder.identity()},
        unused=unused,
        dataset=dataset,
        collate=tagger.for_training(world.device),
        lengths=windows.lengths,
        # The mean is over the words of the whole step, so a long sentence counts for more.
        objective=Objective(loss_sum, counts={"loss": count_targets}),
        evaluations={
            name: partial(score, tagger, rows, config, world) for name, rows in corpus.scored.items()
        },
        shared_rows=corpus.shared,
        validation=Validation.on(corpus.validation, metric),
        export=tagger.save,
        reload=lambda folder: Tagger.load(folder).model,
        show=partial(show_mistakes, cells=partial(mistake, card)),
        describe=describe,
        row_id=dataset.row_id,
        **encoder.task_fields(tagger.model, card.max_length),
    )
    return tagger.model, task


def mistake(card: Card, _: int, row: Mapping[str, Any]) -> dict[str, Any]:
    """The sentence twice, with the spans that only the label has, and those that only the prediction has."""
    cells = {"line": row["line"], "confidence": row["confidence"]}
    for key, other in (("label", "prediction"), ("prediction", "label")):
        own = card.decoder.spans(row[key]).items() - card.decoder.spans(row[other]).items()
        cells[key] = Marked(row["words"], dict(own))
    return cells


def marked(words: Sequence[str], tags: Sequence[str]) -> str:
    return " ".join(word if tag == "O" else f"{word}/{tag}" for word, tag in zip(words, tags, strict=True))


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
