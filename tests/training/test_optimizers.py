from dataclasses import replace

import pytest
from torch import nn

from common.training.optimizers import learning_rate, make_optimizer
from toy.config import laptop


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("trapezoid", [1, 1, 1, 0.5]),
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
        ("step", [0.1, 0.1, 0.01, 0.01]),
        ("inverse-sqrt", [(2 / step) ** 0.5 for step in (3, 4, 5, 6)]),
        ("constant", [1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("warmup", [{"warmup": 1 / 3}, {"warmup": None, "warmup_steps": 2}])
def test_schedules(schedule, after_warmup, warmup):
    settings = replace(laptop(), lr=1.0, schedule=schedule, **warmup)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *after_warmup], rel=1e-5
    )


@pytest.mark.parametrize("schedule", ["linear", "cosine", "inverse-sqrt"])
def test_a_run_of_one_step_without_warmup_uses_the_full_rate(schedule):
    assert learning_rate(replace(laptop(), lr=0.3, warmup=None, schedule=schedule), 1, 1) == 0.3


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_norms_and_biases_do_not_decay(kind):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LayerNorm((2, 2)))
    before = {name: parameter.data.fill_(1).clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = parameter.data * 0
    make_optimizer(model, replace(laptop(), optimizer=kind, weight_decay=0.5)).step()
    assert [name for name, value in model.named_parameters() if not value.equal(before[name])] == [
        "0.weight",
        "1.weight",
    ]
