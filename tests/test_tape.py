"""The fast path of `add` gives the results and the errors of the plain one."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics._engine import interval, tape
from tests.support import INF, NAN, Clock, assert_same

REDUCERS = [
    *(rlm.Mean(), rlm.Min(), rlm.Max(), rlm.Sum(), rlm.Last(), rlm.Stats(), rlm.Rate()),
    *(rlm.Quantiles(0.3), rlm.Ema(0.5), rlm.Window(3, of=rlm.Concat()), rlm.Window(3)),
    *(rlm.Lifetime(rlm.Last()), rlm.Window(2, of=rlm.Stats())),
]
types = st.sampled_from([int, float, np.float32, np.float64, np.int8, np.array, bool])
numbers = st.builds(lambda kind, n: kind(n), types, st.integers(-9, 9))
oddities = st.sampled_from([NAN, INF, None, "text", 1j, [1.0, 2.0], [], {}, {"a": 1.0}])
leaves = st.one_of(*[numbers] * 6, oddities)
inner = st.dictionaries(st.sampled_from(["a", "b", 1, 1, 1.0]), leaves)
trees = st.fixed_dictionaries({}, optional={"a": leaves, "b": leaves, "c": leaves, "sub": inner})
calls = st.tuples(
    trees, st.sampled_from([None, None, 0, 1, 2.5, [1, 3]]), st.none() | st.integers(0, 3)
)


def outcomes(rules, calls):
    clock, seen = Clock(), []
    metrics = rlm.Metrics(rules, clock=clock)
    for index, (tree, weight, step) in enumerate(calls, 1):
        try:
            metrics.add(tree, weight=weight, step=step)
        except (TypeError, ValueError) as error:
            seen.append(repr(error))
        if index % 9 == 0 or index == len(calls):
            clock.now += 1
            result = metrics.reduce()
            seen += [result, list(rlm.flatten_tree(result)), metrics.skipped_nans]
    return seen


@given(
    st.fixed_dictionaries({key: st.sampled_from(REDUCERS) for key in "ab"}),
    st.lists(calls, min_size=5, max_size=20),
    st.sampled_from([3, 8192]),
)
def test_the_tape_changes_no_result_and_no_error(rules, calls, block):
    with mock.patch.multiple(tape, _BLOCK=block, _VALUES_PER_KEY=0):
        fast = outcomes(rules, calls)
    with mock.patch.object(interval, "can_tape", return_value=False):
        assert_same(fast, outcomes(rules, calls))


def test_adding_plain_numbers_calls_no_numpy():
    metrics = rlm.Metrics({"w": rlm.Window(5)})
    with (
        mock.patch.object(interval, "as_array", side_effect=AssertionError),
        mock.patch.object(tape, "np", None),
    ):
        for step in range(100):
            metrics.add({"a": 1.0, "b": {"w": step}}, weight=2, step=step)
    assert metrics.reduce() == {"a": 1, "b": {"w": 97}}
