"""Without workers, the next step is loaded while the GPU computes, which is before the step's one wait."""

from dataclasses import replace

import pytest
import torch

from common.runtime.errors import InputError
from support import CPU, lines
from toy import train as toy
from toy.config import laptop


def test_the_next_step_is_loaded_between_the_backward_pass_and_the_wait(tmp_path, monkeypatch):
    events = []

    def note(owner, name, event, applies=lambda *_: True):
        original = getattr(owner, name)

        def noted(*arguments, **keywords):
            events.extend([event] * applies(*arguments))
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noted)

    note(toy, "collate", "load")
    note(torch.Tensor, "backward", "compute")
    note(torch.Tensor, "tolist", "wait", lambda tensor: tensor.dtype == torch.float64)
    toy.main(replace(laptop(), out=tmp_path, epochs=None, max_steps=3), CPU)
    assert events[:9] == ["load", *["compute", "load", "wait"] * 2, "compute", "wait"]


def test_a_bad_row_in_the_next_step_lets_this_one_finish_and_be_saved(tmp_path):
    third = lines(toy.main(replace(laptop(), out=tmp_path / "clean"), CPU) / "trace.jsonl")[2]["rows"]
    with pytest.raises(InputError, match="unreadable"):
        toy.main(replace(laptop(), out=tmp_path / "run", unreadable_row=third[0], save_every=1), CPU)
    assert (tmp_path / "run/checkpoints/step-00000002").exists()
