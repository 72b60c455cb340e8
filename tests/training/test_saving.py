import threading
from dataclasses import replace

import pytest
import torch

from common.errors import InputError, RunFailed
from common.training import checkpoints
from common.training.saver import Saver
from support import lines, on_ranks
from toy.config import laptop
from toy.ranks import train_toy
from toy.train import main


def test_training_goes_on_during_a_save_and_does_not_change_it(tmp_path):
    may_write = threading.Event()
    saver, weight, steps = Saver(tmp_path, 2, lambda: may_write.wait(60)), torch.ones(3), [1]
    saver.start(1, {"model": {"w": weight}, "steps": steps})
    weight += 1
    steps.append(2)
    assert checkpoints.load_newest(tmp_path) is None
    may_write.set()
    saver.wait()
    state = checkpoints.load_newest(tmp_path)
    assert (state["model"]["w"].tolist(), state["steps"]) == ([1, 1, 1], [1])


@pytest.mark.parametrize("flags", [{"save_every": 50}, {"stop_at": 50}])
def test_a_failed_save_ends_the_run_soon_and_is_no_stop(tmp_path, flags):
    train_toy(tmp_path, stop_at=1, epochs=40)
    (tmp_path / "checkpoints/.step-00000050.partial").touch()
    with pytest.raises(RunFailed, match=r"can't write .*step-00000050"):
        train_toy(tmp_path, 2, epochs=40, pause=0.01, **flags)
    assert lines(tmp_path / "metrics.jsonl")[-1]["step"] < 100


def train_with_a_seed_of_ones_own(out, world):
    main(replace(laptop(), out=out, seed=world.rank), world)


def test_ranks_with_other_settings_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"rank 1 on .* differs from rank 0:\n  --seed was 0, and is now 1"):
        on_ranks(2, train_with_a_seed_of_ones_own, tmp_path)
