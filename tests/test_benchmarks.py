"""The benchmarks still run, and rlmetrics agrees with each peer. Nothing here is timed."""

import pytest

from tests.benchmarks.harness import Race, check_race, run_race
from tests.support import need, need_installed


def test_every_peer_gives_the_same_answer():
    for package in ("jax", "ray", "stable_baselines3", "torchmetrics", "elements", "bottleneck"):
        need_installed(package)
    races = need("tests.benchmarks.races")
    for group in races.GROUPS.values():
        for race in group():
            check_race(race)


def test_a_race_with_different_answers_is_not_timed():
    with pytest.raises(AssertionError):
        run_race(Race("work", "peer", lambda: 1.0, lambda: 2.0), rounds=1)
