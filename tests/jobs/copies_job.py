"""Copies of a Metrics in real processes: python -m tests.jobs.copies_job fork|spawn|ray."""

import multiprocessing
import sys

import pytest

import rlmetrics as rlm

WORKERS = 2
DRIVER = rlm.Metrics({"n": rlm.Sum()})  # A forked worker inherits it.


def add_one(metrics):
    metrics.add({"n": 1})
    return metrics


def add_and_drain(metrics):
    return add_one(metrics).drain()


def add_to_the_inherited(_):
    return add_and_drain(DRIVER)


def drain_the_inherited(_):
    return DRIVER.drain()


def check(drains_of_copies, each_adds=1):
    DRIVER.add({"n": 100})
    for _ in range(3):
        DRIVER.merge(*drains_of_copies())
    assert DRIVER.reduce() == {"n": 100 + 3 * WORKERS * each_adds}


def check_pickles(map_):
    """Copies go out to the workers, and either their drains come back or they do."""
    check(lambda: map_(add_and_drain, [DRIVER] * WORKERS))
    check(lambda: [each.drain() for each in map_(add_one, [DRIVER] * WORKERS)])


def on_spawn():
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        check_pickles(pool.map)


def on_fork():
    def forked_drains(work=add_to_the_inherited):
        with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
            return pool.map(work, range(WORKERS))

    check(forked_drains)
    check(lambda: forked_drains(drain_the_inherited), each_adds=0)
    DRIVER.add({"n": 100})
    other = rlm.Metrics({"n": rlm.Sum()})
    other.merge(*forked_drains())
    with pytest.raises(ValueError, match="twice"):
        other.merge(DRIVER.drain())
    assert other.reduce() == {"n": 100 + WORKERS}


def on_ray():
    from docs.examples.local_ray import local_ray

    class Actor:
        def call(self, function, metrics):
            return function(metrics)

    with local_ray() as ray:
        actors = [ray.remote(num_cpus=0)(Actor).remote() for _ in range(WORKERS)]

        def on_actors(function, copies):
            return ray.get([actor.call.remote(function, c) for actor, c in zip(actors, copies)])

        check_pickles(on_actors)


if __name__ == "__main__":
    globals()[f"on_{sys.argv[1]}"]()
    print("passed")
