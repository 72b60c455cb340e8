from soak import soak


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path):
    kills = soak(tmp_path, 2, 0, "toy", ["--max-steps", 80, "--pause", 0.02], sizes=(1, 2))
    assert kills == {"rank": 1, "save": 1}
