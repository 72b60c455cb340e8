"""Learns to read digits: `launch/train.sh mnist`. Every rank runs this, and none asks which it is."""

from functools import partial

from torch import Tensor, nn

from common.cli import train_as_script
from common.files import digest_arrays
from common.images.grey import grey_id
from common.runtime.runs import model_folder
from common.training import Objective, Task, Validation, save_weights, seed_weights, train
from common.world import World
from recipes.mnist.config import Config
from recipes.mnist.data import load_corpus
from recipes.mnist.model import Network
from recipes.mnist.predict import saved_model, score


def loss_sum(model: Network, batch: list[Tensor]) -> dict[str, Tensor]:
    # A sum, not a mean: the loop divides it by the rows of the whole step, on all ranks together.
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")}


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    corpus = load_corpus(config)
    images, labels = corpus.train.tensors
    inputs, scored = {"the data": corpus.digest}, corpus.scored

    seed_weights(config.seed)
    model = Network(images.shape[1], images.shape[2], classes=int(labels.max()) + 1)
    if config.init_from:
        saved = saved_model(model_folder(config.init_from))
        inputs["--init-from"] = digest_arrays(saved.state_dict().values())
        model = saved.with_classes(int(labels.max()) + 1)
    for rows in (corpus.train, *scored.values()):
        model.check(*rows.tensors)

    task = Task(
        recipe=__package__,
        inputs=inputs,
        unused=corpus.unused,
        dataset=corpus.train,
        objective=Objective(loss_sum, counts={"loss": lambda batch: len(batch[1])}),
        head=["layers.10"],
        loads_init_from=True,
        evaluations={name: partial(score, model, rows, config, world) for name, rows in scored.items()},
        validation=Validation.on({"val"} & scored.keys(), "accuracy"),
        describe=lambda row: [int(labels[row])],
        row_id=lambda row: grey_id(images[row], int(labels[row])),
        show=corpus.show_mistakes,
        export=lambda folder: save_weights(model, folder),
    )
    return model, task


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
