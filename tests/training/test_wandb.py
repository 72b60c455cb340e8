"""With the real client: offline, or against a loopback port on which nobody listens."""

import socket

import pytest

from support import TOY, results, run, without_network


def test_there_is_one_wandb_run_from_rank_0_and_a_resume_keeps_its_id(tmp_path):
    out, variables = tmp_path / "run", {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
    command = [*TOY, "--out", out, "--wandb", "trials"]
    run(*command, "--nproc", 2, "--stop-at", 4, status=75, env=variables)
    (first,) = out.glob("wandb/offline-run-*/*.wandb")
    assert first.name == f"run-{(out / 'wandb-id').read_text()}.wandb"
    assert all(word in first.read_bytes() for word in (b"trials", b"global_batch", b"grad_norm"))
    run(*command, env=variables)
    assert [path.name for path in out.glob("wandb/offline-run-*/*.wandb")] == [first.name] * 2
    media = out.glob("wandb/offline-run-*/files/media/*/*")
    assert sorted(path.parent.name for path in media) == ["audio", "images", "table"]


@pytest.mark.cluster
@pytest.mark.parametrize("key", ["", "0" * 40], ids=["no account", "no server"])
def test_wandb_failing_does_not_stop_training(tmp_path, key):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        variables = {"WANDB_BASE_URL": f"http://127.0.0.1:{unused.getsockname()[1]}", "HOME": str(tmp_path)}
        command = without_network(*TOY, "--out", tmp_path / "run", "--wandb", "trials")
        output = run(*command, env=variables | ({"WANDB_API_KEY": key} if key else {}))
    assert "warning: wandb " in output and results(tmp_path / "run")["step"] == 15
