"""A loss over the whole step equals that of one batch, in value and gradient, however the step is cut."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from common.data import Cutter, Plan, ShareLoader, seed_generators
from common.runtime.errors import InputError
from common.settings import Settings
from common.training import Stepper, WholeStepObjective
from support import CPU, on_ranks

GENERATOR = torch.Generator().manual_seed(0)
ROWS = [(torch.randn(6, generator=GENERATOR), row % 3 == 0) for row in range(13)]
# Lengths make the cut sort the rows, so that a micro-batch is no stretch of the step.
LENGTHS = np.arange(13) * 7 % 13 + 1
SETTINGS = Settings(global_batch=13, clip=0)


class Model(nn.Module):
    def __init__(self, noise=False):
        super().__init__()
        torch.manual_seed(0)
        noisy = [nn.BatchNorm1d(8), nn.Dropout(0.5)] if noise else []
        self.layers, self.scale = nn.Sequential(nn.Linear(6, 8), *noisy), nn.Parameter(torch.tensor(0.5))


def embed(model, batch):
    return {"vectors": model.layers(batch[0]), "marked": batch[1]}


def loss(model, tensors):
    vectors = tensors["vectors"]
    # Each row's target is the next one, so the order counts too.
    following = torch.arange(len(vectors)).roll(-1)
    return {
        "loss": functional.cross_entropy(model.scale * vectors @ vectors.T, following),
        "spread": vectors[tensors["marked"]].var(),
        "size": vectors.norm(),
    }


OBJECTIVE = WholeStepObjective(embed, loss, metrics={"size"})


def share_of(settings, rank=0, size=1):
    cutter = Cutter(LENGTHS, settings.micro_batches, size, min_rows=2)
    return next(ShareLoader(ROWS, None, 0).shares(Plan(13, global_batch=13).steps(), cutter.cut, rank, size))


def stepped(cases, noise, world):
    outcomes = []
    for settings in cases:
        model = Model(noise)
        stepper = Stepper(model, torch.optim.SGD(model.parameters()), OBJECTIVE, settings, world)
        result = stepper.step(share_of(settings, world.rank, world.size), 0)
        outcomes.append((result.loss, result.metrics["size"], [p.grad.numpy() for p in model.parameters()]))
    return outcomes


def in_one_graph(settings, noise):
    model, parts = Model(noise), share_of(settings).micro_batches.values()
    embedded = [seed_generators(part.noise_seed) or embed(model, part.batch) for part in parts]
    order = np.concatenate([part.draws.positions for part in parts]).argsort()
    terms = loss(model, {name: torch.cat([each[name] for each in embedded])[order] for name in embedded[0]})
    (total := terms["loss"] + terms["spread"]).backward()
    return total.item(), terms["size"].item(), [p.grad.numpy() for p in model.parameters()]


CUTS = [replace(SETTINGS, micro_batches=count, exact=exact) for count in (1, 2, 5) for exact in (False, True)]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_loss_and_gradient_are_those_of_one_batch(ranks):
    for outcomes in on_ranks(ranks, stepped, [SETTINGS, *CUTS], False):
        for outcome in outcomes:
            torch.testing.assert_close(outcome, in_one_graph(SETTINGS, False), atol=1e-5, rtol=1e-5)


def test_both_passes_have_the_same_dropout_and_exact_gives_the_same_bits():
    alone, spread = (on_ranks(ranks, stepped, CUTS[1::2], True)[-1] for ranks in (1, 3))
    torch.testing.assert_close(spread, alone, atol=0, rtol=0)
    torch.testing.assert_close(alone, [in_one_graph(cut, True) for cut in CUTS[1::2]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_the_reference(precision):
    def scaled_down(model, tensors):  # Or fp16's first loss scale would overflow.
        return {name: term / 100 for name, term in loss(model, tensors).items()}

    settings, model = replace(SETTINGS, micro_batches=3, precision=precision), Model()
    stepper = Stepper(
        model, torch.optim.SGD(model.parameters()), replace(OBJECTIVE, loss=scaled_down), settings, CPU
    )
    assert not stepper.step(share_of(settings), 0).skipped
    found = [(100 * parameter.grad).numpy() for parameter in model.parameters()]
    torch.testing.assert_close(found, in_one_graph(SETTINGS, False)[2], atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embed": lambda model, batch: {"vectors": model.layers(batch[0]).mean(0)}}, "for each row"),
        ({"loss": lambda _, tensors: {"loss": tensors["vectors"].sum(1)}}, "single numbers"),
        ({"metrics": {"sise"}}, "the metric 'sise'"),
    ],
)
def test_a_misshapen_objective_is_named(change, message):
    model = Model()
    stepper = Stepper(model, torch.optim.SGD(model.parameters()), replace(OBJECTIVE, **change), SETTINGS, CPU)
    with pytest.raises(ValueError, match=message):
        stepper.step(share_of(SETTINGS), 0)


def test_compiling_is_refused_by_name():
    model = Model()
    with pytest.raises(InputError, match="refuses --compile"):
        Stepper(model, torch.optim.SGD(model.parameters()), OBJECTIVE, replace(SETTINGS, compile=True), CPU)
