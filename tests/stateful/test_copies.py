"""A copy of a Metrics has its values and its time, and is a worker of its own."""

import copy
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.stored_subclasses import Count
from tests.support import NAN, Clock, assert_same, need, needs_fork, pickled, scenario

each_way = pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])


class Frozen(Count):
    """Its partials cannot go into a state, but can be pickled."""

    def partial(self, values, weights):
        return frozenset(values.tolist())

    empty, merge, result = frozenset, staticmethod(frozenset.union), len


class Named(rlm.Metrics):
    pass


@each_way
def test_a_copy_has_the_same_values_and_time_and_shares_nothing(duplicate):
    clock = Clock()
    rules = {**scenario.RULES, "ids": Frozen(0), "views": {"a": rlm.Max(), "b": rlm.Window(2)}}
    metrics = Named(rules, clock=clock)
    for interval in range(2):
        metrics.reduce()
        scenario.record(metrics, 0, 2, interval)
        metrics.add({"ids": [1, 1, 2], "views": [NAN, interval], "text": "é", "none": None})
    clock.now, metrics.name = 2, "mine"
    twin, wanted = duplicate(metrics), metrics.peek()
    assert (type(twin), twin.name, twin.skipped_nans) == (Named, "mine", metrics.skipped_nans)
    metrics.add({"ids": 7})
    assert_same(twin.reduce(), wanted, tolerance=0)
    assert metrics.reduce()["ids"] == 3


def test_a_pickle_names_no_private_module():
    metrics = rlm.Metrics(scenario.RULES)
    scenario.record(metrics, 0, 2, 0)
    stored = pickle.dumps([metrics, rlm.Moments.of([1]), metrics.timer("t")])
    assert not [
        word for word in (b"rlmetrics._", b"Total", b"Recent", b"_unpack") if word in stored
    ]


@each_way
def test_copies_are_separate_workers(duplicate):
    driver = rlm.Metrics({"n": rlm.Rate()}, clock=Clock())
    for _ in range(4):
        clock, worker = duplicate((driver._clock, driver))
        worker.drain()
        worker.add({"n": 100})
        clock.now = 10
        driver.merge(worker.drain())
    assert driver.reduce() == {"n": 40}


def test_a_timer_goes_with_its_copy():
    metrics = rlm.Metrics(clock=Clock())
    twin, timer = pickled((metrics, metrics.timer("t")))
    with timer:
        pass
    assert (metrics.reduce(), twin.reduce()) == ({}, {"t": 0})


def test_a_deep_copy_shares_a_communicator_that_cannot_be_pickled():
    def rank(comm):
        metrics = rlm.Metrics(comm=comm)
        metrics.add({"x": comm.rank})
        with pytest.raises(TypeError, match="state_dict"):
            pickle.dumps(metrics)
        return copy.deepcopy(metrics).reduce()

    assert run_ranks(rank, 2) == [{"x": 0.5}] * 2


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_use_what_another_thread_held_at_the_fork():
    class Slow:
        def __array__(self, dtype=None, copy=None):
            inside.set()
            release.wait(30)
            return np.full(1, 100)

    def child():
        metrics.add({"n": 2})
        os._exit(metrics.reduce()["n"])

    metrics, inside, release = rlm.Metrics({"n": rlm.Sum()}), threading.Event(), threading.Event()
    metrics.add({"n": 1})
    other = threading.Thread(target=metrics.add, args=({"n": Slow()},))
    other.start()
    inside.wait(30)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    release.set()
    other.join()
    process.join(30)
    assert (process.exitcode, metrics.reduce()) == (3, {"n": 101})


def test_stable_baselines3_saves_a_model_that_holds_one(tmp_path):
    sb3 = need("stable_baselines3")
    model = sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu")
    model.metrics = rlm.Metrics()
    model.metrics.add({"loss": 2})
    model.save(tmp_path / "model")
    assert sb3.PPO.load(tmp_path / "model", device="cpu").metrics.reduce() == {"loss": 2}


@each_way
@pytest.mark.parametrize("name", ["_state", "_start", "_fold", "_claim"])
def test_a_subclass_may_have_attributes_with_everyday_names(duplicate, name):
    metrics = Named()
    setattr(metrics, name, "its own")
    metrics.add({"loss": 1})
    twin = duplicate(metrics)
    assert (twin.reduce(), getattr(twin, name)) == ({"loss": 1}, "its own")
