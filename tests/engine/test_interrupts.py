"""Whenever Ctrl-C comes, a call is whole or undone, and the object goes on working."""

import contextlib
import copy
import itertools
import random
import threading
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics._engine import collector
from rlmetrics.testing import run_ranks
from tests.stored_subclasses import Count
from tests.support import NAN, Clock, Counting, assert_same, needs_signals
from tests.support.interrupts import ctrl_c_after, interrupt_at

RULES = {
    "ever": rlm.Lifetime(),
    "views": {"new": rlm.Stats(), "tail": rlm.Window(3, rlm.Concat())},
    "own": Count(0),
    "array": rlm.Window(2),
}
MIXED = {"ever": 1, "a": {"loss": NAN}, "views": 2, "own": 1, "array": np.ones(3000), "text": "x"}


def busy(comm=None):
    metrics = rlm.Metrics(RULES, comm=comm, clock=Clock())
    metrics.add({**MIXED, "moves": 1.0})
    metrics.reduce()
    for _ in range(2):
        metrics.add({"loss": 1.0, "ever": 2.0})
    metrics.add({**MIXED, "views": 3})
    for _ in range(2):
        metrics.add({"loss": 2.0, "kl": 1.0})
    return metrics


def drained():
    worker = rlm.Metrics(RULES, clock=Clock())
    worker.add({**MIXED, "new": 1, "moves": {"down": 1}})
    return worker.drain()


def other_state():
    metrics = busy()
    metrics.reduce()
    return metrics.state_dict()


def folding_add(metrics, _):
    metrics._Metrics__state.collector.buffer.room = 1
    metrics.add({"loss": 5.0, "ever": 5.0})


CALLS = {
    "add known floats": (lambda m, _: m.add({"loss": 5.0, "ever": 5.0}, weight=2, step=1), list),
    "add known means": (lambda m, _: m.add({"loss": 5.0, "kl": 5.0}, weight=2), list),
    "add new means": (lambda m, _: m.add({"kl": 5.0, "loss": 5.0}), list),
    "add with a fold": (folding_add, list),
    "add anything": (lambda m, _: m.add({**MIXED, "new": [1, 2]}), list),
    "add a huge array": (lambda m, huge: m.add({"array": huge}), lambda: np.zeros(140_000)),
    "add a key that moves": (lambda m, _: m.add({"ever": 1, "moves": {"down": 1}}), list),
    "reduce": (lambda m, _: m.reduce(), list),
    "sync": (lambda m, _: m.sync(), list),
    "peek": (lambda m, _: m.peek(), list),
    "drain": (lambda m, _: m.drain(), list),
    "merge": (lambda m, partial: m.merge(partial, partial), drained),
    "load_state_dict": (lambda m, state: m.load_state_dict(state), other_state),
}


def what_follows(metrics):
    """All that a user could see from here on. Another thread looks, so no lock may be held."""

    def look(_):
        metrics.add({"loss": 3.0, "ever": 1.0})
        return repr([metrics.reduce(), metrics.skipped_nans, metrics.reduce()])

    return run_ranks(look, 1)[0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("name", "wrap"), [*((name, None) for name in CALLS), ("reduce", Counting), ("peek", Counting)]
)
@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interrupt_at_any_point_leaves_the_call_whole_or_undone(name, wrap, stride):
    (call, make), seen = CALLS[name], set()
    argument, comm = make(), wrap and wrap(rlm.LocalComm())
    whole = busy(comm)
    call(whole, argument)
    allowed = {what_follows(whole), what_follows(busy(comm))}
    for point in itertools.count(step=stride):
        metrics = busy(comm)
        interrupted = interrupt_at(point, call, metrics, argument)
        seen.add(what_follows(metrics))
        assert seen <= allowed, f"at point {point}"
        if not interrupted:
            break
    assert seen == allowed
    assert len(seen) == (1 if name in ("peek", "sync") else 2)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
@needs_signals
@pytest.mark.parametrize("size", [1, 200])
def test_real_signals_lose_no_value_and_split_no_call(size):
    rules, chooser = {"*": rlm.Lifetime()}, random.Random(0)
    tree = {"a": 1, "b": 1, "c": np.ones(size, int), "d": np.ones(size, int)}
    for _ in range(1000):
        metrics, spare, finished = rlm.Metrics(rules), rlm.Metrics(rules), 0
        metrics.add(tree)
        state = metrics.state_dict()
        spare.load_state_dict(state)
        with (
            mock.patch.object(collector, "_LEAST_ROOM", 12),
            ctrl_c_after(chooser.uniform(2e-4, 2e-3)),
        ):
            for finished in range(200):
                metrics.add(tree)
                finished += 1
                [metrics.reduce, metrics.peek, list][finished % 3]()
                spare.merge(spare.drain()) if finished % 2 else spare.load_state_dict(state)
        result, left = run_ranks(lambda _, pair=(metrics, spare): [m.reduce() for m in pair], 1)[0]
        count = result["a"]
        assert count - 1 in (finished, finished + 1)
        assert result == {"a": count, "b": count, "c": size * count, "d": size * count}
        assert left in ({"a": 1, "b": 1, "c": size, "d": size}, {})  # A drain's result can be lost.


@needs_signals
def test_ctrl_c_while_add_waits_for_another_thread():
    class Slow:
        def __array__(self, dtype=None, copy=None):
            inside.set()
            release.wait(30)
            return np.ones(1)

    metrics, inside, release = rlm.Metrics(), threading.Event(), threading.Event()
    other = threading.Thread(target=metrics.add, args=({"x": Slow()},))
    other.start()
    inside.wait(30)
    with ctrl_c_after(0.05):  # Any other error would pass through.
        metrics.add({"x": 9.0})
    release.set()
    other.join()
    assert metrics.reduce() == {"x": 1}


@pytest.mark.parametrize("rules", [None, {"n": rlm.Lifetime()}])
@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize("via", [lambda metrics: metrics, copy.deepcopy])
def test_a_reduce_that_ends_on_only_some_ranks_fails_the_next_on_all(rules, earlier, via):
    class Struck(Counting):
        def allgather(self, obj):
            everyone = super().allgather(obj)
            if self.rank == 0 and self.calls == earlier + 1:
                raise KeyboardInterrupt
            return everyone

    def rank(comm):
        metrics = rlm.Metrics(rules, comm=Struck(comm))
        for _ in range(earlier):
            metrics.reduce()
        metrics.add({"n": 1})
        with contextlib.suppress(KeyboardInterrupt):
            metrics.reduce()
        metrics = via(metrics)
        for call in (metrics.reduce, metrics.peek, metrics.reduce):
            with pytest.raises(ValueError, match=r"interrupted.*rank 0"):
                call()
        metrics.reset()
        metrics.add({"n": 3})
        return metrics.reduce()

    assert_same(run_ranks(rank, 2), [{"n": 6 if rules else 3.0}] * 2)
