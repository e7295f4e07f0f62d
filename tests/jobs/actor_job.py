"""The scenario by drain and merge: python -m tests.jobs.actor_job ENGINE."""

import multiprocessing
import sys

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import Clock, assert_same, scenario

SIZE = 3


class Worker:
    def __init__(self):
        self.metrics = rlm.Metrics(scenario.RULES, clock=Clock())

    def work(self, rank, interval):
        scenario.record(self.metrics, rank, SIZE, interval)
        return self.metrics.drain()

    def add(self, tree):
        self.metrics.add(tree)
        return self.metrics.drain()


def call_new_worker(method, *arguments):
    return getattr(Worker(), method)(*arguments)


def check(call):
    """`call(rank, method, *arguments)` runs a method of a `Worker` in another process."""
    clock = Clock()
    driver = rlm.Metrics(scenario.RULES, clock=clock)
    for interval in range(2):
        driver.merge(*(call(rank, "work", rank, interval) for rank in range(SIZE)))
        with pytest.raises(TypeError, match="'loss'"):
            call(1, "add", {"loss": np.ones(2, complex)})
        with pytest.raises(ValueError, match=r"'all' is a dict .* but a number in partial 0"):
            driver.merge(call(1, "add", {"all": 1}))
        clock.now += scenario.SECONDS
        assert_same(driver.reduce(), scenario.expected(SIZE, interval), 1e-12)
    print("passed")


def on_pool():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        check(lambda rank, *arguments: pool.apply(call_new_worker, arguments))


def on_ray():
    from docs.examples.local_ray import local_ray

    with local_ray() as ray:
        actors = [ray.remote(num_cpus=0)(Worker).remote() for _ in range(SIZE)]
        check(lambda rank, method, *args: ray.get(getattr(actors[rank], method).remote(*args)))


if __name__ == "__main__":
    globals()[f"on_{sys.argv[1]}"]()
