import pytest
from soak import soak


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path):
    kills = soak(tmp_path, 2, 0, "toy", ["--max-steps", 80, "--pause", 0.02], sizes=(1, 2))
    assert kills == {"rank": 1, "save": 1}


@pytest.mark.cluster
def test_so_does_a_sharded_run(tmp_path):
    kills = soak(tmp_path, 5, 0, "toy", ["--max-steps", 120, "--blocks", 2, "--shard"], sizes=(1, 2, 3))
    assert sum(kills.values()) == 5
