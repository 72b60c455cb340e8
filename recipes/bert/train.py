"""Fine-tunes an encoder: `launch/train.sh bert --data glue/SST-2`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from common.cli import train_as_script
from common.data import class_balanced_weights
from common.runtime import InputError
from common.text import Batch, Encoder, TextModel, count_targets, logits_of, use_cpu_dropout
from common.training import Objective, Task, Validation, choose_metric, seed_weights, show_mistakes, train
from common.world import World
from recipes.bert.config import Config
from recipes.bert.data import METRICS, TextDataset, load_corpus, targets_of
from recipes.bert.model import build_model, row_losses
from recipes.bert.predict import score


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    encoder = Encoder.of_run(config.model, config, world)
    corpus, schema = load_corpus(config, encoder.tokenizer, encoder.fitting_length(config.max_length))
    labels, dataset = schema.labels, TextDataset(corpus.train, schema.labels)
    metric = choose_metric(config.metric, schema.metric, METRICS[labels.kind])
    if labels.kind == "regression":
        check_scores(config, dataset)

    seed_weights(config.seed)
    model = build_model(encoder, labels, config.dropout)
    text = TextModel(model, encoder.tokenizer, schema.max_length, config.pack)
    collate, unused = text.for_training(world.device), encoder.unused | corpus.unused
    if config.varlen:
        from recipes.bert.speed.varlen import use_varlen

        if not (in_one_lane := use_varlen(text)):
            unused["varlen"] = "this model's rows can't be packed"
        collate = in_one_lane or collate
    elif config.cpu_dropout and world.device.type == "cpu" and not config.compile:
        use_cpu_dropout(model)

    def sums(model: Any, batch: Batch) -> dict[str, Tensor]:
        # transformers' own loss is a mean over the micro-batch, which would depend on the cut.
        losses = row_losses(logits_of(model, batch), batch["targets"], labels.kind, config.label_smoothing)
        return {"loss": (losses * batch["is_real"]).sum()}

    def export(folder: Path) -> None:
        text.save(folder)
        schema.save(folder)

    first_tokens = encoder.tokenizer.convert_ids_to_tokens(dataset.tokens[0][:, 0].tolist())
    task = Task(
        recipe=__package__,
        inputs=corpus.digests | {"the model (--model or --init-from)": encoder.identity()},
        unused=unused,
        dataset=dataset,
        collate=collate,
        lengths=dataset.tokens.lengths,
        weights=class_balanced_weights(targets_of(corpus.train, labels)) if config.balance_classes else None,
        objective=Objective(sums, counts={"loss": count_targets}, graphed=not config.varlen),
        evaluations={
            name: partial(score, text, TextDataset(examples, labels), config, world)
            for name, examples in corpus.scored.items()
        },
        shared_rows=corpus.shared,
        validation=Validation.on(corpus.validation, metric),
        export=export,
        reload=lambda folder: build_model(Encoder(folder), labels),
        show=partial(show_mistakes, cells=mistake),
        describe=dataset.describe,
        row_id=dataset.row_id,
        first_row=[*dataset.describe(0)[:2], " ".join(first_tokens)],
        **encoder.task_fields(model, schema.max_length),
    )
    return model, task


def mistake(_: int, row: Mapping[str, Any]) -> dict[str, Any]:
    shown = {name: row[name] for name in ("line", "label", "prediction", "confidence") if name in row}
    return shown | {side: row[side][:1000] for side in ("text", "pair") if side in row}


def check_scores(config: Config, dataset: TextDataset) -> None:
    if config.balance_classes or config.label_smoothing:
        raise InputError("--balance-classes and --label-smoothing need classes, but these labels are scores")
    # A head starts near 0 and moves little, and the correlations would not show that it has fallen short.
    if config.check_scale and (size := np.median(np.abs(targets_of(dataset.examples, dataset.labels)))) > 100:
        raise InputError(
            f"the scores are about {size:g} in size, which the model would not reach. Divide them by"
            " that, or take their logarithm. --no-check-scale trains on them as they are."
        )


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
