"""What holds for every built-in reducer."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import check_reducer, shards
from tests.support import INF, NAN, Clock, assert_same, through_json
from tests.support.scenario import RULES

every_reducer = pytest.mark.parametrize("reducer", RULES.values(), ids=repr)


def intervals(reducer, *batches):
    """Add each list of leaves in an interval of its own, which lasts 2 seconds."""
    clock, results = Clock(), []
    metrics = rlm.Metrics({"x": reducer}, clock=clock)
    for leaves in batches:
        for leaf in leaves:
            metrics.add({"x": leaf})
        clock.now += 2
        results.append(metrics.reduce().get("x", "absent"))
    return results


@every_reducer
def test_the_laws(reducer):
    check_reducer(reducer)


@every_reducer
@given(st.lists(st.floats(-9, 9), max_size=12), st.data())
def test_it_gives_what_its_four_methods_give_in_a_subclass(reducer, values, data):
    """A built-in reducer merges many partials at once, and a subclass merges pairs."""

    def merged(rule):
        clock = Clock()
        driver = rlm.Metrics({"x": rule}, clock=clock)
        workers = [rlm.Metrics({"x": rule}, clock=clock) for _ in parts]
        for worker, part in zip(workers, parts):
            worker.add({"x": part})
        clock.now = 2
        driver.merge(*[worker.drain() for worker in workers])
        return driver.reduce()

    parts = data.draw(shards(np.array(values)))
    own = copy.copy(reducer)
    own.__class__ = type("Own", (type(reducer),), {})
    assert_same(merged(reducer), merged(own))


@pytest.mark.parametrize(
    ("reducer", "wanted"),
    [
        (rlm.Mean(), [2.0, "absent", NAN, 8.0]),
        (rlm.Min(), [1, "absent", NAN, 8]),
        (rlm.Last(), [3, "absent", NAN, 8]),
        (rlm.Sum(), [4, 0, 0, 8]),
        (rlm.Rate(), [2.0, 0.0, 0.0, 4.0]),
        (rlm.Window(2), [2.0, 2.0, 2.0, 5.5]),
        (rlm.Window(2, of=rlm.Sum()), [4, 4, 4, 11]),
        (rlm.Lifetime(), [4, 4, 4, 12]),
        (rlm.Lifetime(rlm.Mean()), [2.0, 2.0, 2.0, 4.0]),
        (rlm.Ema(0.75), [2.0, 2.0, 2.0, 3.5]),
    ],
    ids=repr,
)
def test_a_full_an_idle_and_an_all_nan_interval(reducer, wanted):
    assert_same(intervals(reducer, [1, 3, NAN], [], [NAN, []], [8]), wanted)


@every_reducer
def test_no_data_gives_nan_or_zero_without_a_warning(reducer):
    (result,) = intervals(reducer, [[]])
    for value in rlm.flatten_tree({"x": result}).values():
        assert np.all((value != value) | (value == 0))


@every_reducer
def test_infinity_raises_no_warning_and_can_be_saved(reducer):
    metrics = rlm.Metrics({"x": reducer}, clock=Clock())
    for leaf in (INF, [-INF, 1e308, 1e308], -1e308):
        metrics.add({"x": leaf}, weight=3)
    restored = rlm.Metrics({"x": reducer}, clock=Clock())
    restored.load_state_dict(through_json(metrics.state_dict()))
    assert_same(restored.reduce(), metrics.reduce(), tolerance=0)


def test_weights_only_mask_the_other_reducers():
    rules = {"sum": rlm.Sum(), "last": rlm.Last(), "q": rlm.Quantiles(0.5), "cat": rlm.Concat()}
    result = rlm.reduce_towers([dict.fromkeys(rules, (1, 3, 9))], weights=[[5, 1, 0]], rules=rules)
    assert_same(result, {"sum": 4, "last": 3, "q": {"p50": 2.0}, "cat": np.array([1, 3, 9])})


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: rlm.Mean(axis=1), ValueError, "axis"),
        (lambda: rlm.Stats(ddof=-1), ValueError, "ddof"),
        (lambda: rlm.Window(0), ValueError, "size"),
        (lambda: rlm.Window(5, of=rlm.Mean), TypeError, "of must"),
        (lambda: rlm.Window(5, of=rlm.Lifetime()), ValueError, "of cannot"),
        (lambda: rlm.Window(5, of=rlm.Rate()), ValueError, "of cannot"),
        (lambda: rlm.Lifetime(rlm.Ema(0.5)), ValueError, "of cannot"),
        (lambda: rlm.Lifetime(rlm.Window(5)), ValueError, "of cannot"),
        (lambda: rlm.Ema(1), ValueError, "decay"),
        (lambda: rlm.Ema(-0.1), ValueError, "decay"),
        (lambda: rlm.Quantiles(), ValueError, "qs"),
        (lambda: rlm.Quantiles(50), ValueError, "from 0 to 1"),
        (lambda: rlm.Quantiles(0.5, 0.5), ValueError, "distinct"),
        (lambda: rlm.Quantiles([0.5]), TypeError, "qs"),
    ],
)
def test_bad_arguments(build, error, words):
    with pytest.raises(error, match=words):
        build()
