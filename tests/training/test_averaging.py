import pytest
import torch
from safetensors.torch import load_file

from common.cli.options import training_settings
from common.runtime.errors import Stopped
from support import CPU, losses, weights_hash
from toy.train import main


def train(out, *flags):
    usual = ["--schedule", "constant", "--warmup", 0, "--max-steps", 8, "--out", out]
    main(training_settings("toy", list(map(str, [*usual, *flags]))), CPU)
    return out


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), "--save-every", 1, "--keep", 8)


def weights_at(run, step):
    tensors = load_file(run / f"checkpoints/step-{step:08d}/tensors.safetensors")
    return {
        name.removeprefix("/model/"): value for name, value in tensors.items() if name.startswith("/model/")
    }


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        (["--average-last", 3, "--average-every", 2], {4: 1 / 3, 6: 1 / 3, 8: 1 / 3}),
        (["--ema", 0.2, "--average-every", 3], {2: 0.2 * 2 / 11, 5: 0.2 * 9 / 11, 8: 0.8}),
    ],
)
def test_the_final_model_is_the_average_and_training_is_undisturbed(plain, tmp_path, flags, shares):
    final = load_file(train(tmp_path / "whole", *flags) / "final/model.safetensors")
    for name in ("token_head.weight", "norm.running_var"):
        torch.testing.assert_close(
            final[name], sum(share * weights_at(plain, step)[name] for step, share in shares.items())
        )
    assert losses(tmp_path / "whole") == losses(plain)
    with pytest.raises(Stopped):
        train(tmp_path / "stopped", *flags, "--stop-at", 6)
    assert weights_hash(train(tmp_path / "stopped", *flags)) == weights_hash(tmp_path / "whole")
