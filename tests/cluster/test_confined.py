"""Nodes as they are: without a network, with read-only folders, with small disks."""

import shlex
import shutil
import sys

from hosts import needs

from support import EXACT, ROOT, TOY, results, run, weights_hash, without_network
from toy.encoder import write_colours

pytestmark = needs("unshare", "mount")


def confined(mounts, *command):
    """The mounts are seen by this command alone."""
    script = " && ".join(shlex.join(["mount", *map(str, words)]) for words in mounts)
    return without_network("unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh", *command)


def test_after_prepare_a_run_needs_no_network_and_writes_only_to_its_folder(encoder, tmp_path):
    home, data = tmp_path / "home", write_colours(tmp_path / "data")
    # The hub's cache, as a download of the model leaves it.
    stored, commit = home / ".cache/huggingface/hub/models--tests--tiny", "0" * 40
    shutil.copytree(encoder, stored / "snapshots" / commit)
    (stored / "refs").mkdir()
    (stored / "refs/main").write_text(commit)
    plain = [
        "env",
        "-u",
        "HF_HOME",
        "-u",
        "HF_HUB_OFFLINE",
        "-u",
        "SAMESTEP_CACHE",
        "-u",
        "XDG_CACHE_HOME",
        f"HOME={home}",
    ]
    flags = ["bert", "--model", "tests/tiny", "--data", data, "--nproc", 2]
    run(*without_network(*plain, sys.executable, "-m", "common.cli", "prepare", *flags))
    read_only = [["--bind", "-o", "ro", folder, folder] for folder in (home, data, ROOT)]
    run(*confined(read_only, *plain, ROOT / "launch/train.sh", *flags, "--out", tmp_path / "run"), cwd=ROOT)
    assert results(tmp_path / "run")["eval"]["count"] == 31


def test_too_little_shared_memory_is_named_at_the_start(tmp_path):
    small = [["-t", "tmpfs", "-o", "size=8k", "tmpfs", "/dev/shm"]]
    output = run(*confined(small, *TOY, "--out", tmp_path, "--workers", 2), status=2)
    assert "/dev/shm has" in output and "--shm-size" in output and "step 1/" not in output


def test_a_full_disk_keeps_the_last_whole_checkpoint(exact_run, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    train = shlex.join(map(str, [*TOY, *EXACT, "--max-steps", 25, "--out", disk / "run", "--nproc", 2]))
    script = f"""
        {train} --stop-at 4
        head -c 1G /dev/zero >{disk}/ballast; truncate --size -24K {disk}/ballast
        {train} --stop-at 6; echo "status $?"
        rm {disk}/ballast; {train}; cp -r {disk}/run {tmp_path}"""
    output = run(*confined([["-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]], "sh", "-c", script))
    assert "earlier checkpoints are intact" in output and "status 1" in output, output
    assert output.count("resuming after step 4") == 2 and weights_hash(tmp_path / "run") == weights_hash(
        exact_run
    )
