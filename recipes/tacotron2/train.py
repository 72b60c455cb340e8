"""Trains a voice: `launch/train.sh tacotron2 --data LJSpeech-1.1`."""

from functools import partial

from torch import Tensor, nn

from common.cli import train_as_script
from common.files.digest import digest_file
from common.runtime.runs import model_folder
from common.training import Objective, Task, Validation, choose_metric, seed_weights, train
from common.world import World
from recipes.tacotron2 import loss, pictures
from recipes.tacotron2.card import Card
from recipes.tacotron2.config import Config
from recipes.tacotron2.data import Batch, collate, load_corpus
from recipes.tacotron2.model import Tacotron2
from recipes.tacotron2.scoring import LOWER_IS_BETTER, METRICS, score


def objective(card: Card, guidance: float) -> Objective:
    """The mel loss is a mean over the step's real frames, and the others over its real decoder steps."""

    def sums(model: Tacotron2, batch: Batch) -> dict[str, Tensor]:
        given = model(batch), batch, card
        terms = {"mel": loss.mel_sums(*given).sum(), "stop": loss.stop_sums(*given).sum()}
        return terms | ({"attention": guidance * loss.off_diagonal_sums(*given).sum()} if guidance else {})

    def steps(batch: Batch) -> int:
        return int(loss.steps_of(batch, card).sum())

    counts = {"mel": lambda batch: int(batch.frames.sum()), "stop": steps}
    return Objective(sums, counts | ({"attention": steps} if guidance else {}))


def build_task(config: Config, world: World) -> tuple[nn.Module, Task]:
    """Every rank runs this from top to bottom, and none needs to know which rank it is."""
    metric = choose_metric(config.metric, "loss", METRICS)
    card, speech, held_out = load_corpus(config)
    inputs = {"the training set": speech.digest} | (
        {"the validation set": held_out.digest} if held_out else {}
    )

    seed_weights(config.seed)
    model = Tacotron2(card)
    if config.cuda_graphs:
        from recipes.tacotron2.graphs import GraphedLoop  # Only this flag needs that file.

        model.decoder.training_loop = GraphedLoop()
    if config.init_from:
        model.adopt(source := model_folder(config.init_from))
        inputs["--init-from"] = digest_file(source / "model.safetensors")

    task = Task(
        recipe=__package__,
        inputs=inputs,
        dataset=speech,
        collate=collate,
        lengths=speech.frames,
        length_unit="frames",
        objective=objective(card, config.guided_attention),
        evaluations={"val": partial(score, model, held_out, config, world)} if held_out else {},
        validation=Validation("val", metric, LOWER_IS_BETTER[metric]) if held_out else None,
        export=model.save,
        describe=speech.labels.__getitem__,
        show=partial(pictures.show, model, held_out or speech),
    )
    return model, task


def main(config: Config, world: World) -> None:
    train(*build_task(config, world), config, world)


if __name__ == "__main__":
    train_as_script(__package__)
