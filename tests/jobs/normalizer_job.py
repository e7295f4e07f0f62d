"""A Normalizer's copies in real processes: python -m tests.jobs.normalizer_job ENGINE."""

import multiprocessing
import pickle
import sys

import numpy as np
import pytest

import rlmetrics as rlm

WORKERS = 2
TURNS = 4
DRIVER = rlm.Normalizer(1)  # A forked worker inherits it.


def observations(turn):
    return [[turn], [turn + 1]]


def play(normalizer, turn):
    normalizer.update(observations(turn))
    return normalizer


def play_and_drain(normalizer, turn):
    return play(normalizer, turn).drain()


def play_in_the_inherited(turn):
    return play_and_drain(DRIVER, turn)


def check(driver, play_turn):
    """`play_turn(turn)` gives a drain of each worker. The driver has seen 100 and 300."""
    seen = [[100], [300]]
    for turn in range(TURNS):
        driver.merge(*play_turn(turn))
        seen += observations(turn) * WORKERS
    assert driver.moments.count.tolist() == [len(seen)]
    assert driver.moments.mean == pytest.approx(np.mean(seen))
    assert driver.moments.var() == pytest.approx(np.var(seen))


def new_driver():
    driver = rlm.Normalizer(1)
    driver.update([[100], [300]])
    return driver


def check_pickles(starmap):
    """Copies go out to the workers, and either their drains come back or they do."""
    first = new_driver()
    check(first, lambda turn: starmap(play_and_drain, [(first, turn)] * WORKERS))
    second = new_driver()
    check(second, lambda turn: [w.drain() for w in starmap(play, [(second, turn)] * WORKERS)])


def on_spawn():
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        check_pickles(lambda function, calls: pool.starmap(function, calls, chunksize=1))


def on_fork():
    context = multiprocessing.get_context("fork")
    with context.Pool(WORKERS) as pool:
        check_pickles(lambda function, calls: pool.starmap(function, calls, chunksize=1))

    def fork_and_play(turn):
        with context.Pool(WORKERS) as pool:
            return pool.map(play_in_the_inherited, [turn] * WORKERS)

    DRIVER.update([[100], [300]])
    check(DRIVER, fork_and_play)

    other = rlm.Normalizer(1)
    other.merge(*fork_and_play(0))
    DRIVER.update([0])
    with pytest.raises(ValueError, match="count twice"):
        other.merge(DRIVER.drain())


class Actor:
    def __init__(self, state):
        self.normalizer = rlm.Normalizer(1)
        self.normalizer.load_state_dict(state)

    def call(self, function, *arguments):
        return function(*arguments)

    def play(self, moments, turn):
        self.normalizer.adopt(moments)
        assert self.normalizer.moments.count == moments.count
        return play_and_drain(self.normalizer, turn)


def on_ray():
    from docs.examples.local_ray import local_ray

    state = new_driver().state_dict()
    driver = rlm.Normalizer(1)
    driver.load_state_dict(state)
    with local_ray() as ray:
        actors = [ray.remote(num_cpus=0)(Actor).remote(state) for _ in range(WORKERS)]
        check(driver, lambda turn: ray.get([a.play.remote(driver.moments, turn) for a in actors]))
        check_pickles(
            lambda function, calls: ray.get(
                [actor.call.remote(function, *call) for actor, call in zip(actors, calls)]
            )
        )


def check_ranks(comm):
    with pytest.raises(ValueError, match="no communicator"):
        rlm.Normalizer(1).sync()
    rlm.Normalizer(1, comm=rlm.LocalComm()).sync()

    loaded = rlm.Normalizer(1, comm=comm)
    loaded.load_state_dict(new_driver().state_dict())
    assert loaded([300.0]).tolist() == [1]
    loaded.sync()
    assert loaded.moments.count.tolist() == [2]

    loaded.update([200])
    rank_0s = pickle.loads(comm.allgather(pickle.dumps(loaded))[0])
    rank_0s.update([400 * comm.rank])
    rank_0s.sync()
    assert rank_0s.moments.count.tolist() == [5]
    assert rank_0s.moments.mean == pytest.approx(200)


def on_mpi4py():
    from mpi4py import MPI

    check_ranks(MPI.COMM_WORLD)


def on_torch():
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    check_ranks(rlm.TorchComm())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[f"on_{sys.argv[1]}"]()
    print("passed", flush=True)
