"""Reducers that users write."""

import re

import pytest

import rlmetrics as rlm
from rlmetrics.testing import check_reducer, run_ranks
from tests.stored_subclasses import Scaled
from tests.support import shared_error, through_json


class Distinct(rlm.Reducer):
    def __init__(self, most=9, key=None):
        self.most, self.key = most, key

    def empty(self):
        return set()

    def partial(self, values, weights):
        if (values > 100).any():
            raise ValueError("ids end at 100")
        return set(values.tolist())

    def merge(self, left, right):
        return left | right

    def result(self, partial):
        if len(partial) > self.most:
            raise ValueError("too many")
        return len(partial)


def test_it_works_across_ranks_intervals_and_a_resume():
    def rank(comm):
        def build():
            distinct = Distinct(key=lambda: comm)
            rules = {"a": distinct, "b": rlm.Lifetime(distinct), "c": rlm.Window(2, of=distinct)}
            return rlm.Metrics(rules, comm=comm)

        first, second = build(), build()
        first.add(dict.fromkeys("abc", (comm.rank, 7)))
        first.reduce()
        first.add(dict.fromkeys("abc", 8))
        second.load_state_dict(through_json(first.state_dict()))
        return second.reduce()

    assert run_ranks(rank, 3) == [{"a": 1, "b": 5, "c": 1}] * 3
    check_reducer(Distinct(most=10_000))


def test_its_errors_come_from_the_call_that_caused_them():
    metrics = rlm.Metrics({"id": Distinct()})
    metrics.add({"id": 1, "x": 1})
    with pytest.raises(ValueError, match="'id': ids end at 100"):
        metrics.add({"x": 9, "id": 101})
    assert metrics.reduce() == {"id": 1, "x": 1}


@pytest.mark.parametrize(("limits", "words"), [([1, 1], "'id': too many"), ([5, 6], "most=6")])
def test_ranks_fail_together(limits, words):
    def rank(comm):
        rlm.reduce_towers([{"id": comm.rank}], rules={"id": Distinct(limits[comm.rank])}, comm=comm)

    assert words in str(shared_error(rank, 2))


def test_no_shortcut_bypasses_a_subclass():
    class Doubled(rlm.Mean):
        def partial(self, values, weights):
            return super().partial(2 * values, weights)

    assert rlm.reduce_towers([{"x": 1.0}, {"x": 3.0}], rules={"x": Doubled()}) == {"x": 4}


def test_a_partial_that_cannot_be_saved_is_named():
    class Frozen(Distinct):
        def empty(self):
            return frozenset()

    metrics = rlm.Metrics({"id": Frozen()})
    metrics.add({"id": 1})
    with pytest.raises(TypeError, match=r"'id'.*frozenset"):
        metrics.state_dict()


def test_the_default_repr_shows_every_setting_in_a_fixed_order():
    reducer = Distinct(key={"b", "a"})
    reducer._hidden = 1
    assert repr(reducer) == """Distinct(most=9, key=["'a'", "'b'"], _hidden=1)"""


@pytest.mark.parametrize(
    ("parent", "arguments"),
    [(rlm.Last, ()), (rlm.Window, (1,)), (rlm.Lifetime, ()), (rlm.Lifetime, (rlm.Last(),))],
)
def test_an_override_of_partial_is_honoured_and_steps_still_count(parent, arguments):
    class Absolute(parent):
        def partial(self, values, weights):
            return super().partial(abs(values), weights)

    metrics = rlm.Metrics({"x": Absolute(*arguments)})
    metrics.add({"x": -3}, step=2)
    metrics.add({"x": 0}, step=1)
    metrics.merge(metrics.drain())
    assert metrics.reduce() == {"x": 3}
    check_reducer(Absolute(*arguments))


@pytest.mark.parametrize("wrap", [lambda of: of, rlm.Lifetime, lambda of: {"a": rlm.Window(2, of)}])
def test_the_settings_of_a_subclass_are_compared(wrap):
    def build(k, comm=None):
        metrics = rlm.Metrics({"x": wrap(Scaled(k))}, comm=comm)
        metrics.add({"x": 1})
        return metrics

    error = shared_error(lambda comm: build([1, 100][comm.rank], comm).reduce(), 2)
    assert re.search(r"k=1\b.*k=100", str(error))
    build(1).load_state_dict(build(1).state_dict())
    with pytest.raises(ValueError, match=r"k=1\b.*k=100"):
        build(100).load_state_dict(build(1).state_dict())


def test_a_module_name_earns_no_trust():
    class Doubled(rlm.Sum):
        __module__ = rlm.Sum.__module__

        def merge(self, left, right):
            raise ValueError("never")

    with pytest.raises(ValueError, match="never"):
        rlm.Metrics({"x": Doubled()}).add({"x": 1})
