"""The checks can fail, each for its own law."""

import collections
import math

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import check_communicator, check_reducer, run_ranks
from tests.support import Counting

Boxed = collections.namedtuple("Boxed", "total")


def broken(**methods):
    return type("Broken", (rlm.Sum,), methods)()


def extend_in_place(self, left, right):
    left += right
    return left


@pytest.mark.parametrize(
    ("reducer", "law"),
    [
        (broken(empty=lambda self: 1), "identity"),
        (
            broken(
                empty=lambda self: 0,
                partial=lambda s, v, w: float(v.max()),
                merge=lambda s, a, b: max(a, b),
            ),
            "identity",
        ),
        (broken(merge=lambda self, a, b: (a + b) / 2 if a and b else a + b), "associativity"),
        (broken(partial=lambda self, values, weights: float(values.mean())), "split invariance"),
        (broken(partial=lambda self, v, w: len(v) * (1 if w is None else 2)), "split invariance"),
        (broken(empty=lambda s: [], partial=lambda s, v, w: [1], merge=extend_in_place), "purity"),
        (broken(partial=lambda self, values, weights: values.sort() or 0), "purity"),
        (broken(partial=lambda self, values, weights: Boxed(1)), "state round trip"),
    ],
)
def test_a_broken_reducer_fails(reducer, law):
    with pytest.raises(AssertionError, match=law):
        check_reducer(reducer)


@pytest.mark.parametrize(
    ("spoil", "law"),
    [
        (lambda items: items[::-1], "rank order"),
        (lambda items: items[:1], "rank order"),
        (
            lambda items: [{**i, "b": np.float32(i["b"])} if type(i) is dict else i for i in items],
            "exact",
        ),
        (lambda items: [i[:65_536] if type(i) is bytes else i for i in items], "large"),
    ],
)
def test_a_broken_communicator_fails(spoil, law):
    class Broken(Counting):
        def allgather(self, obj):
            return spoil(super().allgather(obj))

    with pytest.raises(AssertionError, match=law):
        run_ranks(lambda comm: check_communicator(Broken(comm)), 2)
    check_communicator(rlm.LocalComm())


def test_a_reducer_with_a_narrower_domain():
    class LogSum(rlm.Sum):
        def partial(self, values, weights):
            return sum(map(math.log, values))

    with pytest.raises(ValueError, match=r"math domain|expected a positive"):
        check_reducer(LogSum())
    check_reducer(LogSum(), values=[0.5, 2, 9])
    with pytest.raises(AssertionError, match="identity"):
        check_reducer(broken(empty=lambda self: 1), values=range(3))
    for values in ([], [math.nan]):
        with pytest.raises(ValueError, match="values must"):
            check_reducer(LogSum(), values=values)


def test_a_reducer_that_gives_other_results_through_metrics_fails():
    by_accident = broken(_result_after=lambda self, partial, seconds: partial + 1)
    with pytest.raises(AssertionError, match="agreement with Metrics"):
        check_reducer(by_accident)
