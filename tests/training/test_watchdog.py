import time
from contextlib import nullcontext

from common.world.watchdog import Watchdog
from support import on_ranks


def wait_for_a_slow_rank(watched, world):
    verdicts = []
    watchdog = Watchdog(1, verdicts.append)
    watchdog.world = world
    world.gather(None)
    if world.rank == 1:
        with world.pulse.watched() if watched else nullcontext():
            time.sleep(5)
    world.gather(None)
    watchdog.stop()
    return verdicts


def test_a_rank_that_builds_a_cache_may_take_its_time_but_one_that_trains_may_not():
    assert on_ranks(2, wait_for_a_slow_rank, False) == [[], []]
    assert any(
        "the others wait for rank 1" in verdict for verdict in on_ranks(2, wait_for_a_slow_rank, True)[0]
    )
