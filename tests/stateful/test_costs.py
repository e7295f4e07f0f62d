"""How work and memory grow, counted in function calls and bytes. Nothing here is timed."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.benchmarks.growth import calls_made


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [128, 256, 1024])
def test_filling_a_large_window_is_linear_whatever_the_size_of_the_arrays(size):
    def values_merged(total):
        metrics, array, lengths = rlm.Metrics({"x": rlm.Window(10**6)}), np.ones(size), []

        def counting(self, partials, merge=rlm.Window._merge_many):
            lengths.extend(len(partial[0]) for partial in partials)
            return merge(self, partials)

        with mock.patch.object(rlm.Window, "_merge_many", counting):
            for _ in range(total // size):
                metrics.add({"x": array})
            assert metrics.reduce() == {"x": 1}
        return sum(lengths)

    assert 256_000 < values_merged(256_000) < 5 * 256_000
    assert values_merged(768_000) < 5 * 768_000


def test_other_keys_cost_a_call_nothing():
    def cost(others):
        metrics, tree = rlm.Metrics({"w": rlm.Window(100)}), {"x": 1.0, "w": np.ones(1000)}
        metrics.add({f"k{index}": 1.0 for index in range(others)})
        metrics.add(tree)
        repr(metrics)

        def work():
            for _ in range(50):
                metrics.add(tree)

        return np.array([calls_made(work), peak_bytes(work)])

    assert (cost(10_000) < 1.2 * cost(10)).all()


@pytest.mark.parametrize(
    ("reducer", "array", "weight", "wanted"),
    [
        (rlm.Window(50_000), lambda: np.ones(20_000_000, np.uint8), None, 1),
        (rlm.Window(50_000), lambda: np.ones(2_500_000), None, 1),
        (rlm.Mean(), lambda: np.ones(20_000_000, np.uint8), 2, 1),
        (rlm.Mean(), lambda: np.ones((4000, 5000), np.uint8).T, np.ones((5000, 1)), 1),
        (rlm.Mean(axis=0), lambda: np.ones((2_000_000, 10), np.uint8), 2, np.ones(10)),
    ],
    ids=["window of bytes", "window of floats", "weight", "strided", "rows"],
)
def test_a_20_mb_array_needs_a_few_blocks_beyond_what_is_kept(reducer, array, weight, wanted):
    metrics, tree = rlm.Metrics({"x": reducer}), {"x": array()}
    kept = 2_000_000 * isinstance(reducer, rlm.Window)
    assert peak_bytes(lambda: metrics.add(tree, weight=weight)) < 3_000_000 + 7 * kept
    assert metrics.reduce()["x"] == pytest.approx(wanted)


def test_keys_that_are_made_up_without_end_are_forgotten():
    metrics = rlm.Metrics({"ever": rlm.Lifetime()})
    for interval in range(60):
        metrics.add({"ever": 1, **{f"{interval}/{index}": 1.0 for index in range(200)}})
        assert metrics.reduce()["ever"] == interval + 1
    assert len(metrics._Metrics__state.collector.known.leaves) < 5000


@pytest.mark.parametrize("rules", [None, {"k0": rlm.Max(), "k1": rlm.Sum()}])
def test_floats_and_ints_by_turns_cost_about_what_floats_do(rules):
    def cost(zero):
        rows = np.random.default_rng(0).normal(size=(500, 20)).tolist()
        trees = [{f"k{at}": x if x > 0 else zero for at, x in enumerate(row)} for row in rows]
        metrics = rlm.Metrics(rules)

        def work():
            for tree in trees:
                metrics.add(tree)
            assert metrics.reduce()["k7"] == pytest.approx(np.maximum(rows, 0)[:, 7].mean())

        return calls_made(work)

    assert cost(0) < 1.5 * cost(0.0)


@pytest.mark.parametrize("kind", [dict, list])
def test_a_wide_cycle_is_refused_at_once(kind):
    keys = [f"k{index}" for index in range(30)]
    cycle = kind()
    if kind is dict:
        cycle.update(dict.fromkeys(keys, cycle))
    else:
        cycle.extend([cycle] * 30)
    metrics = rlm.Metrics()
    metrics.add({"x": {key: dict.fromkeys(keys, 1.0) for key in keys} if kind is dict else 1.0})

    def work():
        with pytest.raises(ValueError, match="contain itself"):
            metrics.add({"x": cycle})

    assert calls_made(work) < 5000
