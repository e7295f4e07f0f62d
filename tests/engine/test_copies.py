"""A copy of a Metrics has its values and its time, and is a worker of its own."""

import contextlib
import copy
import multiprocessing
import os
import pickle
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.stored_subclasses import Count
from tests.support import (
    NAN,
    Clock,
    CutOffComm,
    assert_same,
    need,
    need_installed,
    needs_fork,
    pickled,
    run,
    scenario,
)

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
        word for word in (b"rlmetrics._", b"_Recent", b"_Newest", b"Summary") if word in stored
    ]


@each_way
def test_copies_are_separate_workers(duplicate):
    stopped = Clock()
    driver = rlm.Metrics({"n": rlm.Rate()}, clock=stopped)
    for _ in range(4):
        clock, worker = duplicate((stopped, driver))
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


@pytest.mark.slow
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


def total(*values, comm=None):
    metrics = rlm.Metrics({"n": rlm.Lifetime()}, comm=comm)
    for value in values:
        metrics.add({"n": value})
    return metrics


def loaded(metrics):
    twin = total()
    twin.load_state_dict(metrics.state_dict())
    return twin


every_way = pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled, loaded])


@every_way
@pytest.mark.parametrize(("adds", "wanted"), [([1], 104), ([], 100)])
@pytest.mark.parametrize("between", [id, rlm.Metrics.reduce])
def test_copies_that_are_drained_into_the_original_count_once(duplicate, adds, wanted, between):
    driver = total(100)
    workers = [duplicate(driver) for _ in range(4)]
    for worker in workers:
        for value in adds:
            worker.add({"n": value})
        driver.merge(pickled(worker.drain()))
        between(driver)
    assert driver.reduce() == {"n": wanted}


@every_way
def test_rounds_of_copies_that_come_back_whole(duplicate):
    driver = duplicate(total(100))
    for _ in range(20):
        for worker in [duplicate(driver) for _ in range(4)]:
            worker.add({"n": 1})
            driver.merge(pickled(worker).drain())
    assert driver.reduce() == {"n": 180}


@every_way
def test_a_workers_own_values_count_when_it_is_returned_as_a_copy(duplicate):
    driver = total(100)
    driver.merge(duplicate(total(1)).drain(), duplicate(total(2)).drain())
    assert driver.reduce() == {"n": 103}


@every_way
def test_a_copy_can_take_its_own_drain_back(duplicate):
    twin = duplicate(total(100))
    twin.merge(duplicate(total(5)).drain())
    twin.merge(twin.drain())
    assert twin.reduce() == {"n": 105}


def test_a_copy_brings_back_what_the_original_has_forgotten():
    metrics = total(100)
    backup = copy.deepcopy(metrics)
    metrics.reset()
    metrics.merge(backup.drain())
    assert metrics.reduce() == {"n": 100}


def test_one_state_on_a_driver_and_its_actors_counts_once():
    state = total(100).state_dict()
    driver, *actors = [total() for _ in range(4)]
    for each in (driver, *actors):
        each.load_state_dict(state)
        each.add({"n": 1})
    for actor in actors:
        driver.merge(actor.drain())
        driver.reduce()
    assert driver.reduce() == {"n": 104}


def test_one_pickle_on_two_ranks_counts_once():
    first = CutOffComm(0, 2)
    stored = pickle.dumps((total(100, comm=first), first))

    def rank(comm):
        metrics, seat = pickle.loads(stored)
        seat.rank = comm.rank
        seat.allgather = comm.allgather
        metrics.add({"n": 1})
        return metrics.reduce()

    assert run_ranks(rank, 2) == [{"n": 102}] * 2


def test_values_that_cannot_be_told_apart_are_refused_and_nothing_changes():
    worker = total(1)
    driver = total(100)
    driver.merge(pickled(worker).drain())
    worker.add({"n": 2})
    for partial in (pickled(worker).drain(), worker.drain()):
        with pytest.raises(ValueError, match="twice"):
            driver.merge(partial)
    assert driver.reduce() == {"n": 101}


def test_workers_that_save_equal_states_are_no_copies_of_each_other():
    driver = rlm.Metrics({"n": rlm.Sum()}, clock=Clock())
    for _ in range(2):
        worker = rlm.Metrics({"n": rlm.Sum()}, clock=Clock())
        worker.add({"n": 1})
        worker.state_dict()
        driver.merge(worker.drain())
    assert driver.reduce() == {"n": 2}


moves = st.tuples(st.sampled_from(["add", "add", "copy", "drain"]), st.integers(0), st.integers(0))


@given(st.lists(moves, max_size=40))
def test_wherever_copies_meet_each_value_counts_once_or_the_merge_is_refused(moves):
    rules = {"n": rlm.Lifetime(rlm.Concat())}
    workers = [rlm.Metrics(rules), rlm.Metrics(rules)]
    for value, (move, first, second) in enumerate(moves):
        one = workers[first % len(workers)]
        other = workers[second % len(workers)]
        if move == "add":
            one.add({"n": value})
        elif move == "copy":
            workers.append(pickled(one))
        else:
            with contextlib.suppress(ValueError):
                other.merge(one.drain())
        held = other.peek().get("n", np.empty(0)).tolist()
        assert len(set(held)) == len(held)


@pytest.mark.parametrize("way", [copy.deepcopy, "state"])
def test_a_rate_keeps_the_time_of_a_drain_that_was_merged_back(way):
    clock = Clock()
    metrics = rlm.Metrics({"n": rlm.Rate()}, clock=clock)
    metrics.add({"n": 10})
    clock.now = 1
    metrics.merge(metrics.drain())
    if way == "state":
        metrics.load_state_dict(metrics.state_dict())
    else:
        clock, metrics = way((clock, metrics))
    metrics.add({"n": 10})
    clock.now = 2
    assert metrics.reduce() == {"n": 10}


@pytest.mark.distributed
@pytest.mark.parametrize("engine", [pytest.param("fork", marks=needs_fork), "spawn", "ray"])
def test_copies_in_real_processes_count_once(engine):
    if engine == "ray":
        need_installed("ray")
    assert run(sys.executable, "-m", "tests.jobs.copies_job", engine).split()[-1] == "passed"


@each_way
def test_an_original_that_loads_its_own_state_still_knows_its_copies(duplicate):
    metrics = rlm.Metrics({"n": rlm.Sum()})
    metrics.add({"n": 100})
    twin = duplicate(metrics)
    twin.add({"n": 1})
    metrics.load_state_dict(metrics.state_dict())
    metrics.merge(twin.drain())
    assert metrics.reduce() == {"n": 101}
