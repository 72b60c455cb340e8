"""Trains a translator: `launch/train.sh translation --data multi30k --src en --tgt de`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.cli import train_as_script
from common.files import pretrained, table_format
from common.formats.parallel import Corpus
from common.runtime.runs import model_folder
from common.text import vocabulary
from common.training import (
    Objective,
    Task,
    Validation,
    choose_metric,
    kept_preprocessing,
    padding_limit,
    seed_weights,
    show_samples,
    train,
)
from common.world import World
from recipes.translation import data
from recipes.translation.config import Config
from recipes.translation.model import (
    Translator,
    loss_sum,
    new_translator,
    pretrained_translator,
    saved_translator,
)
from recipes.translation.predict import score

log = logging.getLogger(__name__)

_LAYOUT = ("layers", "decoder_layers", "width", "feed_forward", "heads", "norm", "init_std", "dropout")


def starting_translator(
    corpus: Corpus, parent: Path | None, config: Config
) -> tuple[Translator, dict[str, str]]:
    """The model to train, and the digests of what it is made from. A fork has its `parent`'s tokenizer."""
    characters = corpus.characters | set(config.prefix or "") - set("{}") if config.add_characters else set()
    seed_weights(config.seed)
    if source := model_folder(config.init_from) if config.init_from else config.model:
        translator = pretrained_translator(source, corpus.directions, config, characters, parent)
        inputs = {"the model (--model or --init-from)": pretrained.identity(source)}
        if vocabulary.target_codes(translator.tokenizer) and config.prefix is None:
            inputs["the language codes"] = "".join(translator.card.prefixes)
        return translator, inputs
    if parent:
        tokenizer = vocabulary.load_tokenizer(parent)
    elif config.tokenizer:
        tokenizer = vocabulary.given_vocabulary(config.tokenizer)
    else:
        tokenizer = data.learnt_vocabulary(corpus, config)
    tokenizer = vocabulary.with_characters(tokenizer, characters)
    return new_translator(tokenizer, corpus.directions, config, parent), {}


def unused(
    config: Config, corpus: Corpus, translator: Translator, is_fork: bool
) -> Iterator[tuple[str, str]]:
    """The settings that do nothing in this run, each with the reason."""
    yield "split_duplicates", "the copies of a held-out pair always leave the training data"
    if not config.temperature:
        yield "replacement", "there is no --temperature"
    if not corpus.train[0].held_out:
        yield "split_seed", "no pairs are held out"
    if not any(table_format(pairs.paths[0]) for pairs in corpus.train + corpus.val + corpus.test):
        yield from ((name, "the data has no table") for name in ("source_column", "target_column"))
    if config.model or config.init_from:
        yield from ((name, "a pretrained model keeps its own") for name in (*_LAYOUT, "vocab_size"))
    elif config.tokenizer:
        yield "vocab_size", "--tokenizer gives the vocabulary"
    else:
        yield "add_characters", "a learnt vocabulary has all characters"
        yield "max_unknown", "a learnt vocabulary has all characters"
    if is_fork:
        yield "vocab_size", "a fork keeps its parent's vocabulary"
    if config.init_from:
        yield "model", "--init-from gives the model"
    if config.prefix is not None and vocabulary.target_codes(translator.tokenizer):
        yield "language_codes", "--prefix takes the place of this model's codes"


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    metric = choose_metric(config.metric, "bleu", ("bleu", "chrf", "loss"))
    corpus, parent = data.load_corpus(config), kept_preprocessing(config, world)
    translator, origin = starting_translator(corpus, parent, config)
    dataset = data.TokenPairs(corpus, translator.tokenizer, translator.card, config)
    translator = replace(translator, card=dataset.card)
    model, tokenizer = translator.model, translator.tokenizer
    if config.shard and (halves := [each for each in model.modules() if getattr(each, "layerdrop", 0)]):
        log.warning("--shard trains every layer in every pass, so this model's LayerDrop is turned off")
        for half in halves:
            half.layerdrop = 0.0

    def sums(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": loss_sum(model, batch, config.label_smoothing)}

    layout = model.get_decoder().config
    shapes = padding_limit(world.device, layout.hidden_size), getattr(layout, "max_position_embeddings", None)
    inputs = {f"the set {pairs.name}": pairs.digest for pairs in corpus.train + corpus.val + corpus.test}
    return model, Task(
        recipe=__package__,
        inputs=inputs | origin | {"the vocabulary": vocabulary.digest_vocabulary(tokenizer)},
        unused=dict(unused(config, corpus, translator, bool(parent))),
        dataset=dataset,
        collate=data.Collator(tokenizer.pad_token_id, *shapes),
        lengths=dataset.lengths,
        weights=dataset.weights(config.temperature, config.replacement),
        # The step divides by the target tokens of all ranks, so a long sentence counts for more.
        objective=Objective(sums, counts={"loss": data.count_targets}),
        named_rows={"tokens": vocabulary.token_rows(model, tokenizer)},
        save_preprocessing=translator.save_preprocessing,
        loads_init_from=True,
        added=translator.added,
        shared_rows=corpus.shared,
        evaluations={
            pairs.name: partial(score, translator, list(pairs), pairs.direction, config, world)
            for pairs in corpus.val + corpus.test
        },
        validation=Validation.on([pairs.name for pairs in corpus.val], metric),
        baseline=bool(config.model or config.init_from),
        export=translator.save,
        reload=lambda folder: saved_translator(folder).model,
        describe=lambda row: [tokenizer.decode(side, skip_special_tokens=True) for side in dataset[row]],
        show=partial(show_samples, title="Sample translations"),
    )


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
