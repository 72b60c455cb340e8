"""A sharded run is the same run on any number of ranks."""

from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from sharded import EXACT, on_nodes, together, toy

from common.core import checkpoints, pieces
from common.training.exports import save_weights
from common.training.sharding import collectives, evaluating
from support import lines, losses, results, train_recipe, weights_hash
from toy.encoder import write_encoder
from toy.every_recipe import tiny


class WithModes(torch.optim.RMSprop):
    """As a schedule-free optimizer, it moves the weights for an evaluation."""

    def train(self):
        pass

    @torch.no_grad()
    def eval(self):
        torch._foreach_mul_(self.param_groups[0]["params"], 0.9)


def with_an_own_optimizer(model, task):
    return replace(task, optimizer=lambda model: WithModes(model.parameters(), 0.003, momentum=0.5))


def with_a_weight_that_few_rows_use(model, task):
    """So that in most steps some ranks have a gradient for it, and some have none."""
    block, rare = model.blocks[0], []
    block.rare = torch.nn.Linear(64, 64)
    block.outer.register_forward_hook(lambda _, __, output: block.rare(output) if rare else output)

    def sums(model, batch):
        rare[:] = [row for row in batch["rows"].tolist() if row % 9 == 0]
        return task.objective.sums(model, batch)

    return replace(
        task, objective=replace(task.objective, sums=sums), evaluations={}, validation=None, show=None
    )


def with_a_block_that_runs_twice(model, task):
    model.blocks.append(model.blocks[0])
    return replace(task, export=partial(save_weights, model))


CASES = {
    "adamw with clipping": {"clip": 0.1},
    "sgd with an average": {"optimizer": "sgd", "lr": 0.002, "ema": 0.9},
    "muon": {"optimizer": "muon"},
    "lamb with frozen layers": {"optimizer": "lamb", "freeze": ("tokens", "blocks.0")},
    # BatchNorm over three rows would magnify bf16's rounding, and so would AdamW, whose first step follows
    # the sign of even the smallest gradient.
    "bf16 with activation checkpointing": {
        "precision": "bf16",
        "optimizer": "sgd",
        "lr": 0.002,
        "activation_checkpointing": True,
        "noise": False,
    },
    "activation checkpointing with noise": {"activation_checkpointing": True},
    "an optimizer of one's own": {"change": with_an_own_optimizer},
    "a block that runs twice": {"change": with_a_block_that_runs_twice},
    "a weight that few rows use": {"change": with_a_weight_that_few_rows_use},
}


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """Each case unsharded, on one rank, and on three ranks that two take over from."""
    folder = tmp_path_factory.mktemp("toys")

    def cases(kind, **more):
        return [partial(toy, folder / name / kind, **EXACT, **CASES[name], **more) for name in CASES]

    jobs = [
        (1, cases("plain", shard=False) + cases("one")),
        (3, cases("resumed", stop_at=3)),
        (2, cases("resumed")),
    ]
    for ranks, each in jobs:
        assert not any(together(ranks, each))
    return folder


@pytest.mark.xdist_group("sharded toys")
@pytest.mark.parametrize("case", CASES)
def test_the_bits_hold_across_a_resume_at_another_size(toys, case):
    plain, one, resumed = (toys / case / kind for kind in ("plain", "one", "resumed"))
    assert weights_hash(resumed) == weights_hash(one)
    assert lines(resumed / "fingerprints.jsonl") == lines(one / "fingerprints.jsonl")
    assert results(resumed) == results(one)
    # The same bits could be wrong on every size alike.
    norms = [[entry["grad_norm"] for entry in lines(run / "metrics.jsonl")] for run in (resumed, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    ours, theirs = (load_file(run / "final/model.safetensors") for run in (one, plain))
    takes_small_steps = CASES[case].get("optimizer") == "sgd"
    torch.testing.assert_close(ours, theirs, atol=1e-5 if takes_small_steps else 1e-4, rtol=0)


def recipe_run(recipe, flags, world, room=None):
    with patch.object(evaluating, "_ROOM_ON_A_CPU", 2**30 if room is None else room):
        train_recipe(recipe, flags, world)


def flags_of(recipe, folder):
    _, flags = tiny(recipe, folder)
    if recipe == "bert":
        write_encoder(folder / "encoder", num_hidden_layers=2)
    return [*flags, "--global-batch", 10, "--micro-batches", 5, "--eval-batch", 4, "--eval-every", 100]


@pytest.mark.parametrize("sizes", [(1, 3), pytest.param((1, 2, 3, 5), marks=pytest.mark.slow)])
def test_bert_and_translation_give_one_hash_on_any_size_and_across_a_resume(tmp_path, sizes):
    flags = {recipe: flags_of(recipe, tmp_path / recipe) for recipe in ("bert", "translation")}

    def runs(out, *more, room=None):
        more = ["--shard", "--exact", "--max-steps", 3, *more]
        return [
            partial(recipe_run, recipe, [*flags[recipe], *more, "--out", tmp_path / recipe / out], room=room)
            for recipe in flags
        ]

    # On three ranks, evaluation may keep no block, so they are gathered for every token that is generated.
    jobs = {3: runs("resumed", "--stop-at", 2), 2: runs("resumed")}
    for ranks in sizes:
        jobs[ranks] = jobs.get(ranks, []) + runs(str(ranks), room=0 if ranks == 3 else None)
    for ranks, each in jobs.items():
        assert not any(together(ranks, each))
    for recipe in flags:
        outs = [tmp_path / recipe / str(out) for out in (*sizes, "resumed")]
        assert len({(weights_hash(out), (out / "predictions.jsonl").read_text()) for out in outs}) == 1


def test_without_exact_the_losses_are_the_plain_runs_and_a_resume_may_switch(tmp_path):
    for recipe in ("bert", "translation"):
        flags = [*flags_of(recipe, tmp_path / recipe), "--max-steps", 20]
        plain, switched = tmp_path / recipe / "plain", tmp_path / recipe / "switched"
        train_recipe(recipe, [*flags, "--out", plain])
        train_recipe(recipe, [*flags, "--out", switched, "--stop-at", 2])
        sharded = [*flags, "--out", switched, "--shard", "--stop-at", 18]
        assert not any(together(2, [partial(recipe_run, recipe, sharded)]))
        train_recipe(recipe, [*flags, "--out", switched])
        assert len(losses(plain)) == 20
        assert losses(switched) == pytest.approx(losses(plain), abs=1e-4)


def with_nccls_collectives(job, world):
    """Gloo has them too, though they are slow there."""
    with patch.object(collectives, "_is_gloo", lambda _: False):
        return job(world=world)


def test_nodes_with_a_copy_each_and_nodes_without_a_shared_folder(tmp_path):
    # Six micro-batches leave the second node idle in the second round.
    exact, within = {"exact": True, "micro_batches": 6, "noise": False}, {"shard_within_nodes": True}
    cases = {
        "one round": {"micro_batches": 4, "noise": False} | within,
        "two rounds": {"micro_batches": 6, "noise": False} | within,
        "within": exact | within,
        "over all": exact | {"stop_at": 2},
    }
    jobs = [partial(on_nodes, partial(toy, Path(name), **own), 2, tmp_path) for name, own in cases.items()]
    jobs[1] = partial(with_nccls_collectives, jobs[1])
    assert not any(together(4, jobs))
    first = tmp_path / "node-0"
    assert not list((tmp_path / "node-1").iterdir())
    assert len(list(first.glob("within/checkpoints/*/part-*"))) == 2
    assert len(list(first.glob("over all/checkpoints/*/part-*"))) == 4

    assert not any(
        together(1, [partial(toy, out, **exact) for out in (first / "over all", tmp_path / "one")])
    )
    assert (
        weights_hash(first / "within") == weights_hash(first / "over all") == weights_hash(tmp_path / "one")
    )
    for name in ("one round", "two rounds"):
        assert losses(first / name) == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


class Factored(torch.optim.Optimizer):
    """Its state has one value for each column, and so is not shaped like a weight."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            squares = weight.grad.square().sum(0, keepdim=True).sqrt()
            state = self.state[weight]
            state["columns"] = state["columns"] + squares if state else squares + 1e-3
            weight -= self.param_groups[0]["lr"] * weight.grad / state["columns"]


def with_factors(model, task):
    return replace(task, optimizer=lambda model: Factored(model.parameters(), {"lr": 0.05}))


class TwoFaced(torch.nn.Module):
    """It runs twice in a pass, with other weights each time."""

    def __init__(self):
        super().__init__()
        self.faces, self.calls = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(2)), count()

    def forward(self, hidden):
        return hidden + self.faces[next(self.calls) % 2](hidden).tanh()


def with_a_two_faced_block(model, task):
    model.blocks.extend([TwoFaced()] * 2)
    return replace(task, export=lambda folder: None)


@pytest.mark.parametrize("change", [with_factors, with_a_two_faced_block])
def test_what_only_exact_refuses_trains_as_it_does_unsharded(tmp_path, change):
    run = partial(toy, change=change, micro_batches=3)
    jobs = [partial(run, tmp_path / "plain", shard=False), partial(run, tmp_path / "sharded", stop_at=3)]
    *trained, refusal = together(
        2, [*jobs, partial(run, tmp_path / "sharded"), partial(run, tmp_path / "exact", exact=True)]
    )
    assert not any(trained)
    assert losses(tmp_path / "sharded") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)
    assert ("refuses Factored" if change is with_factors else "blocks.2 comes in pieces") in refusal


def test_a_vit_with_lora_is_saved_merged_and_its_best_model_is_tested(tmp_path):
    _, flags = tiny("imagenet", tmp_path)
    (tmp_path / "data/test").symlink_to(tmp_path / "data/val")
    flags += ["--model", "timm/test_vit", "--lora-rank", 2, "--exact", "--micro-batches", 2, "--max-steps", 3]
    # The rate rises so high that an earlier model is the best one.
    flags += ["--eval-every", 1, "--metric", "loss", "--lr", 30, "--optimizer", "adamw", "--warmup-steps", 30]
    train_recipe("imagenet", [*flags, "--out", tmp_path / "plain"])
    assert not any(
        together(2, [partial(recipe_run, "imagenet", [*flags, "--shard", "--out", tmp_path / "two"])])
    )

    ours, theirs = (load_file(tmp_path / run / "best/model.safetensors") for run in ("two", "plain"))
    assert ours.keys() == theirs.keys() and not any("lora" in name for name in ours)
    found = results(tmp_path / "two")
    assert found["best"]["step"] < 3
    assert found["best_on_tests"]["test"]["loss"] == pytest.approx(found["best"]["loss"], rel=1e-4)
    assert found["best"]["loss"] == pytest.approx(results(tmp_path / "plain")["best"]["loss"], rel=1e-2)
    assert found["test"] == found["val"]


def norms_of_shards(tensors, world):
    from torch.distributed.tensor import Shard, distribute_tensor

    from common.world.shard_group import shard_group

    mesh = shard_group(world, False).mesh
    sharded = [distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in tensors]
    return pieces.norms(sharded), checkpoints.copy_to_cpu(sharded[0])


def test_norms_are_right_and_the_same_on_any_shards():
    torch.manual_seed(0)
    tensors = [torch.randn(4, 1001), 1e-20 * torch.randn(2), 1e25 * torch.randn(7, 3, 5), torch.zeros(3, 3)]
    tensors += [torch.tensor([1, torch.nan]), torch.tensor([[torch.inf, 1]])]
    (one, plain), (three, part) = (together(n, [partial(norms_of_shards, tensors)])[0] for n in (1, 3))
    assert torch.equal(one[:4], three[:4]) and not three[4:].isfinite().any()
    assert one[:4].tolist() == pytest.approx(
        [float(each.double().norm()) for each in tensors[:4]], rel=1e-6, abs=0
    )
    assert torch.equal(plain, tensors[0]) and torch.equal(part.rows, tensors[0][:2])
