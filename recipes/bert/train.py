"""Fine-tunes an encoder: `launch/train.sh bert --data glue/SST-2`."""

from functools import partial
from typing import Any

from torch import Tensor

from common.cli import train_as_script
from common.data import class_balanced_weights
from common.runtime.errors import InputError
from common.runtime.runs import model_folder
from common.training import Objective, Task, Validation, choose_metric, seed_weights, train
from common.world import World
from recipes.bert.config import Config
from recipes.bert.data import load_corpus
from recipes.bert.model import Pretrained, save_model
from recipes.bert.packing import logits_of, packing_for
from recipes.bert.scoring import METRICS, loss_sum, score, show_mistakes
from recipes.bert.tokens import Collator


def main(config: Config, world: World) -> None:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    pretrained = Pretrained(model_folder(config.init_from) if config.init_from else config.model)
    corpus = load_corpus(config, pretrained.tokenizer, pretrained.fitting_length(config.max_length))
    labels, collate = corpus.schema.labels, Collator(pretrained.tokenizer)

    metric = choose_metric(config.metric, corpus.schema.metric, METRICS[labels.kind])
    if config.balance_classes and labels.kind == "regression":
        raise InputError("--balance-classes needs classes, but these labels are scores")

    seed_weights(config.seed)
    model = pretrained.classifier(labels)

    def sums(model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        # transformers' own loss is a mean over the micro-batch, which would depend on the cut.
        return {"loss": loss_sum(logits_of(model, batch), batch["targets"], labels.kind)}

    task = Task(
        recipe=__package__,
        inputs=corpus.digests | {"the model (--model or --init-from)": pretrained.identity()},
        dataset=corpus.train,
        collate=packing_for(model, corpus.train, collate, config.varlen) if config.pack else collate,
        lengths=corpus.train.lengths,
        weights=class_balanced_weights(corpus.train.targets) if config.balance_classes else None,
        objective=Objective(sums, counts={"loss": lambda batch: len(batch["targets"])}),
        evaluations={
            name: partial(score, model, dataset, labels, collate, config, world)
            for name, dataset in corpus.scored.items()
        },
        validation=Validation(corpus.validation, metric, metric == "loss") if corpus.validation else None,
        show=partial(show_mistakes, corpus.scored, pretrained.tokenizer),
        describe=corpus.describe,
        export=lambda folder: save_model(folder, model, pretrained.tokenizer, corpus.schema),
    )
    train(model, task, config, world)


if __name__ == "__main__":
    train_as_script(__package__)
