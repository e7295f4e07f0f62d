"""How work and memory grow, counted in function calls and bytes. Nothing here is timed."""

import functools
import gc
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics._engine import collector
from tests.benchmarks.growth import calls_made
from tests.benchmarks.memory import changing_keys, measure, same_key
from tests.stored_subclasses import Count
from tests.support import Clock
from tests.support.scenario import RULES

TENFOLD_WORK = 30  # Merging by halves costs a logarithm more than 10, and a square would cost 100.


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def blocks_in_use():
    gc.collect()
    return sys.getallocatedblocks()


def bytes_needed(calls):
    """The sum of each call's scratch memory, which shows the copying that happens inside numpy."""
    return sum(map(peak_bytes, calls))


@pytest.mark.slow
@pytest.mark.parametrize("size", [128, 256, 1024])
def test_filling_a_large_window_is_linear_whatever_the_size_of_the_arrays(size):
    def cost(total):
        metrics = rlm.Metrics({"x": rlm.Window(10**6)})
        add = functools.partial(metrics.add, {"x": np.ones(size)})
        return bytes_needed([*[add] * (total // size), metrics.reduce])

    assert cost(768_000) < TENFOLD_WORK * cost(76_800)


@pytest.mark.parametrize("rule", [rlm.Mean(), Count(0)], ids=repr)
def test_other_keys_cost_a_call_nothing(rule):
    def cost(others):
        metrics, tree = (
            rlm.Metrics({"w": rlm.Window(100), "*": rule}),
            {"x": 1.0, "w": np.ones(1000)},
        )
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


@pytest.mark.slow
def test_keys_that_are_made_up_without_end_are_forgotten():
    metrics = rlm.Metrics({"ever": rlm.Lifetime()})
    start = blocks_in_use()
    held = []
    for interval in range(24):
        metrics.add({"ever": 1, **{f"{interval}/{index}": 1.0 for index in range(2000)}})
        assert metrics.reduce()["ever"] == interval + 1
        held.append(blocks_in_use() - start)
    assert max(held) < 1.2 * max(held[:12])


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


@pytest.mark.parametrize("calls", [same_key, pytest.param(changing_keys, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [name for name in RULES if name != "quantiles"])
def test_only_concat_grows(name, calls):
    adds = 400 if name in ("concat", "rows") else 2000
    with mock.patch.object(collector, "_LEAST_ROOM", 800):
        few, many = (measure(RULES[name], calls, count) for count in (adds, 10 * adds))
    if name == "concat":
        assert many[1] > 3 * few[1]
    else:
        assert many[0] < 1.3 * few[0] + 20_000
        assert many[1] < 1.3 * few[1]


@pytest.mark.slow
def test_quantiles_stop_growing():
    few, many = (measure(RULES["quantiles"], same_key, adds) for adds in (20_000, 200_000))
    assert many[0] < 1.3 * few[0]
    assert many[1] < 1.3 * few[1]


@pytest.mark.slow
def test_a_new_worker_for_every_task_leaves_the_driver_flat():
    clock = Clock()
    rules = {"window": RULES["window"], "rate": RULES["rate"]}
    driver = rlm.Metrics(rules, clock=clock)
    held = []
    for task in range(1, 5001):
        worker = rlm.Metrics(rules, clock=clock)
        worker.add({"window": task, "rate": 1})
        clock.now = 5
        driver.merge(worker.drain())
        if task % 2500 == 0:
            assert driver.peek() == {"window": task - 2, "rate": task / 5}
            held.append(blocks_in_use())
    assert held[1] - held[0] < 2500


@pytest.mark.parametrize(
    ("rule", "tree"),
    [
        (rlm.Window(10**6), lambda index: {"x": np.ones(100)}),
        (rlm.Window(10**6, rlm.Concat()), lambda index: {"x": np.ones((50, 2))}),
        (rlm.Mean(), lambda index: {f"k{index}": 1.0}),
        (rlm.PerWorker(), lambda index: {"x": 1.0}),
    ],
    ids=["window", "window of rows", "new keys", "per worker"],
)
def test_merging_one_partial_at_a_time_is_linear(rule, tree):
    def cost(count):
        partials = []
        for index in range(count):
            worker = rlm.Metrics({"*": rule})
            worker.add(tree(index))
            partials.append(worker.drain())

        def steps():
            driver = rlm.Metrics({"*": rule})
            return [*(functools.partial(driver.merge, each) for each in partials), driver.reduce]

        return np.array([calls_made(lambda: [step() for step in steps()]), bytes_needed(steps())])

    assert (cost(1000) < TENFOLD_WORK * cost(100)).all()


@pytest.mark.parametrize(
    "tree",
    [lambda key: {key: 1j}, lambda key: {key: {1.5: 1}}, lambda key: {key: 1, "x": "text"}],
    ids=["value", "key", "clash"],
)
@pytest.mark.slow
def test_refused_adds_with_ever_new_keys_leave_little(tree):
    def peak(count):
        metrics = rlm.Metrics()
        metrics.add({"x": 1})

        def work():
            for index in range(count):
                with pytest.raises((TypeError, ValueError)):
                    metrics.add(tree(f"key {index}"))

        return peak_bytes(work)

    assert peak(60_000) < 1.3 * peak(30_000)
