import os
import sys

import pytest
import torch.distributed as dist
from rows import flat
from torch.utils.data import DataLoader

from common.data import DistributedSampler, distribute, environment, make_loader
from common.runtime.errors import InputError
from common.world import join
from support import on_ranks, run, without_network

TORCHRUN = "TORCHELASTIC_RUN_ID=a RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"
SRUN = "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=2"


@pytest.fixture
def place(monkeypatch):
    def place(variables, **arguments):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        loader = make_loader(range(9), 2, **arguments)
        return loader.rank, loader.world_size

    return place


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        (TORCHRUN, (5, 8)),
        ("HOROVOD_RANK=2 HOROVOD_SIZE=3", (2, 3)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
        ("PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=3", (2, 3)),
        (SRUN, (1, 2)),
        (f"{SRUN} RANK=1 WORLD_SIZE=2", (1, 2)),
        (f"{SRUN} {TORCHRUN}", (5, 8)),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),  # A batch script.
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290", (0, 1)),  # salloc's shell.
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_PTY_PORT=1", (0, 1)),  # srun --pty bash
        ("RANK=0 WORLD_SIZE=1", (0, 1)),
        ("RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=", (0, 1)),
    ],
)
def test_the_rank_comes_from_the_launcher(place, variables, expected):
    assert place(variables) == expected
    assert place(variables, rank=6, world_size=7) == (6, 7)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=1 WORLD_SIZE=4", "no launcher started"),
        ("WORLD_SIZE=4", "no launcher started"),
        (f"{TORCHRUN} HOROVOD_RANK=0 HOROVOD_SIZE=2", "both rank 5 of 8.*HOROVOD_RANK"),
        (f"{SRUN} RANK=0 WORLD_SIZE=2", "both rank 1 of 2"),
        ("HOROVOD_RANK=3 HOROVOD_SIZE=3", "rank 3, from HOROVOD_RANK"),
        ("RANK=one WORLD_SIZE=2", "whole numbers"),
    ],
)
def test_stale_or_contradictory_variables_are_refused(place, variables, message):
    with pytest.raises(ValueError, match=message):
        place(variables)


def set_by_hand(folder, world):
    dist.destroy_process_group()
    os.environ.update(RANK=str(world.rank), WORLD_SIZE="2", MASTER_ADDR="localhost")
    stock = DataLoader(range(6), shuffle=True)
    made = [make_loader(range(6), 2), DistributedSampler(range(6)), distribute(stock)]
    for each in made:
        with pytest.raises(ValueError, match=r"no launcher has set.*unset what is stale"):
            list(each)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=world.rank, world_size=2)
    rows = [list(map(int, each)) for each in made]
    dist.barrier()
    return rows


def test_variables_set_by_hand_count_only_once_a_process_group_bears_them_out(tmp_path):
    for first, second in zip(*on_ranks(2, set_by_hand, tmp_path), strict=True):
        assert sorted(first + second) == list(range(6))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=localhost", (None, 0, (0, 1))),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=4 {SRUN}", ("torchrun", 5, (1, 4))),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=4 ACCELERATE_DYNAMO_MODE=default", ("accelerate", 5, (1, 4))),
        (f"{SRUN} SLURM_LOCALID=0 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=1(x2)", ("srun", 1, (0, 1))),
        (f"{SRUN} SLURM_PTY_PORT=1", (None, 0, (0, 1))),
        (
            "HOROVOD_GLOO_RENDEZVOUS_ADDR=localhost HOROVOD_RANK=3 HOROVOD_LOCAL_RANK=1 HOROVOD_LOCAL_SIZE=2",
            ("horovod", 3, (1, 2)),
        ),
    ],
)
def test_the_command_believes_only_a_launchers_own_marks(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert (environment.starter(), environment.rank(), environment.local_place()) == expected


def test_the_rank_is_known_without_torch_and_every_name_still_imports():
    script = """
import sys
from common import data
assert data.environment.rank() == 0 and not {"torch", "numpy"} & set(sys.modules)
assert set(data.__all__) <= set(dir(data)) and not hasattr(data, "make_lodaer")
from common.data import *
assert data.plan.Plan is Plan
print([name for name in data.__all__ if globals()[name].__name__ != name])
"""
    assert run(sys.executable, "-c", script).strip() == "[]"


def test_local_rank_only_tells_whether_the_run_is_distributed(place):
    assert place(TORCHRUN, local_rank=1) == (5, 8)
    assert place("RANK=5 WORLD_SIZE=8", local_rank=1) == (5, 8)
    assert place("RANK=5 WORLD_SIZE=8", local_rank=-1) == place("", local_rank=0) == (0, 1)
    with pytest.raises(ValueError, match="local_rank is 1"):
        place("", local_rank=1)
    with pytest.raises(ValueError, match="not distributed, but this process is rank 5 of 8"):
        place(TORCHRUN, local_rank=-1)


def joins_again(world):
    with pytest.raises(InputError, match="a world of its own"):
        join("cpu")


def test_join_does_not_leave_one_of_several_processes_to_itself(monkeypatch):
    on_ranks(2, joins_again)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InputError, match="WORLD_SIZE is 4, but no launcher"):
        join("cpu")


def in_a_sub_group(world):
    os.environ.update(RANK="7", WORLD_SIZE="9")
    group = dist.new_group([1, 2])
    everyone = list(DistributedSampler(range(6), shuffle=False))
    if world.rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            make_loader(range(5), 2, group=group)
        return everyone, None, None
    loader = make_loader(range(5), 2, train=False, group=group, collate_fn=list)
    batches = list(loader)
    return everyone, flat(batches), loader.gather(batches)


def test_a_group_or_sub_group_outranks_the_variables():
    rows = list(range(5))
    assert on_ranks(3, in_a_sub_group) == [
        ([0, 3], None, None),
        ([1, 4], [0, 2, 4], rows),
        ([2, 5], [1, 3, 4], rows),
    ]


def made_before_joining(folder, world):
    dist.destroy_process_group()
    loader = make_loader(range(9), 2)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=world.rank, world_size=2)
    with pytest.raises(ValueError) as error:
        list(loader)
    dist.barrier()
    return str(error.value)


def test_a_loader_made_before_its_group_is_refused(tmp_path):
    assert "now rank 1 of 2" in on_ranks(2, made_before_joining, tmp_path)[1]


ON_XLA = """
import os
import torch_xla
from common.data import make_loader

def load(_):
    loader = make_loader(range(12), 6, shuffle=False, collate_fn=list)
    os.write(1, f"{loader.rank} of {loader.world_size}: {list(loader)}\\n".encode())

if __name__ == "__main__":
    load(0)
    torch_xla.launch(load)
"""


@pytest.mark.skipif("XLA_PYTHON" not in os.environ, reason="XLA_PYTHON names no interpreter with torch_xla")
def test_the_rank_comes_from_torch_xla_and_asking_early_does_no_harm(tmp_path):
    (tmp_path / "on_xla.py").write_text(ON_XLA)
    command = without_network(os.environ["XLA_PYTHON"], tmp_path / "on_xla.py")
    output = run(*command, env={"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "3"})
    assert "0 of 1: [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]" in output
    assert all(f"{r} of 3: [[{2 * r}, {2 * r + 1}], [{2 * r + 6}, {2 * r + 7}]]" in output for r in range(3))
