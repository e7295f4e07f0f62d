"""Each accelerator can be switched off, which changes no result and no error."""

import contextlib
import cProfile
import pstats
import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics._reduction import (
    fast_columns,
    fast_masks,
    fast_means,
    fast_merges,
    fast_runs,
    fast_scalars,
    fast_walk,
    partial,
)
from rlmetrics._stateful import backlog, fast_tables
from tests.support import INF, NAN, Clock, assert_same, need, pickled

REDUCERS = [
    *(rlm.Mean(), rlm.Min(), rlm.Max(), rlm.Sum(), rlm.Last(), rlm.Stats(), rlm.Rate()),
    *(rlm.Quantiles(0.3), rlm.Ema(0.5), rlm.Window(3, of=rlm.Concat()), rlm.Window(3)),
    *(rlm.Lifetime(rlm.Last()), rlm.Window(2, of=rlm.Stats())),
    {"all": rlm.Mean(), "tail": rlm.Window(2), "top": rlm.Lifetime(rlm.Max())},
    {"raw": rlm.Concat(), "sum": rlm.Sum()},
]
TYPES = [
    float,
    float,
    int,
    np.float32,
    np.float64,
    np.int8,
    np.array,
    bool,
    lambda n: np.full(3, n),
]
ODDITIES = [NAN, INF, None, "text", 1j, [1.0, 2.0], np.ones(0), np.array(1j), {}, {"a": 1.0}, 2]
ODDITIES += [2**53 + 1, 2**70, np.True_, np.arange(600), np.arange(3000), 1e-10]
WEIGHTS = [None, None, None, 0, 1, 2.5, [1, 3, 0], [1, 1, 0], np.array([False, True, True])]
LAYOUTS = [
    ["a", "b"],
    ["b", "c", "a"],
    ["sub/a", "sub/b", "other/a"],
    ["sub/b", "other/a"],
    ["a", "sub/a"],
    ["sub/1"],
]


@st.composite
def histories(draw, types=TYPES, oddities=ODDITIES):
    """Calls that mostly repeat their keys and types, as those of a trainer do."""
    calls = []
    for _ in range(draw(st.integers(1, 4))):
        layout, kind = draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(types))
        for _ in range(draw(st.integers(1, 5))):
            leaves = {name: kind(draw(st.integers(-9, 9))) for name in layout}
            if draw(st.integers(0, 4)) == 4:
                leaves[draw(st.sampled_from([*layout, "sub"]))] = draw(st.sampled_from(oddities))
            tree = {}
            for name, leaf in leaves.items():
                parent, _, key = name.rpartition("/")
                key = draw(st.sampled_from([1, 1, 1.0, True])) if key == "1" else key
                (tree.setdefault(parent, {}) if parent else tree)[key] = leaf
            weight = draw(st.sampled_from(WEIGHTS))
            calls.append((tree, weight, draw(st.none() | st.integers(0, 3))))
    return calls


def decline(*_):
    return None


# For each accelerator: where it is, and a stand-in that leaves all its work to the plain path.
ACCELERATORS = {
    "walk": (fast_walk.KnownLeaves, "walk", decline),
    "scalars": (fast_scalars, "as_numbers", lambda values: values),
    "masks": (fast_masks, "selected", decline),
    "tables": (fast_tables.Tables, "new_table", decline),
    "columns": (fast_columns, "columns_of", decline),
    "means": (fast_means, "fold_column", decline),
    "runs": (fast_runs, "fold_run", decline),
    "merges": (fast_merges, "by_key", decline),
    "headers": (partial, "_read_header", partial._read_header.__wrapped__),
}


@contextlib.contextmanager
def switched_off(*names):
    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch.object(*ACCELERATORS[name]))
        yield


def outcomes(rules, calls):
    """Every result and error, where a second worker gets the same calls and is drained often."""
    clock = Clock()
    metrics = rlm.Metrics(rules, clock=clock)
    worker = rlm.Metrics(rules, clock=clock)
    seen = []
    drains = []

    def attempt(call, *arguments, **options):
        try:
            call(*arguments, **options)
        except (TypeError, ValueError) as error:
            seen.append(repr(error))

    for index, (tree, weight, step) in enumerate(calls, 1):
        attempt(metrics.add, tree, weight=weight, step=step)
        attempt(worker.add, tree, weight=weight, step=step)
        if index % 2 == 0:
            drains.append(pickled(worker.drain()))
        if index % 9 == 0 or index == len(calls):
            attempt(metrics.merge, *drains)
            drains.clear()
            clock.now += 1
            result = metrics.reduce()
            seen += [result, list(rlm.flatten_tree(result)), metrics.skipped_nans]
    return seen


def check_against_the_plain_path(rules, calls, backlog_bytes=1 << 20, off=tuple(ACCELERATORS)):
    with mock.patch.multiple(backlog, _BYTES=backlog_bytes, _BYTES_PER_KEY=0):
        fast = outcomes(rules, calls)
    with switched_off(*off):
        assert_same(fast, outcomes(rules, calls))


some_rules = st.fixed_dictionaries({key: st.sampled_from(REDUCERS) for key in "ab"})


@settings(max_examples=5 * settings().max_examples)
@given(some_rules, histories(), st.sampled_from([5, 1000, 1 << 20]))
def test_all_accelerators_together_change_no_result_and_no_error(rules, calls, backlog_bytes):
    check_against_the_plain_path(rules, calls, backlog_bytes)


@pytest.mark.parametrize("name", ACCELERATORS)
@given(rules=some_rules, calls=histories())
def test_nor_does_each_alone(name, rules, calls):
    check_against_the_plain_path(rules, calls, off=[name])


@given(some_rules, histories())
def test_nor_does_putting_the_fold_off(rules, calls):
    deferred = outcomes(rules, calls)
    # With no reducer trusted, each leaf goes through the four methods inside its own call.
    with mock.patch.object(rlm.Reducer, "_is_built_in", return_value=False):
        assert_same(deferred, outcomes({**rules, "**": rlm.Mean()}, calls))


@given(some_rules, st.data())
def test_nor_do_they_for_tensors(rules, data):
    torch = need("torch")
    types = [
        torch.tensor,
        lambda n: torch.tensor(n / 2, requires_grad=True),
        lambda n: torch.ones(2, 2) * n,
    ]
    oddities = [
        1.0,
        torch.tensor(1j),
        torch.ones(1),
        torch.ones(200),
        torch.empty((), device="meta"),
    ]
    check_against_the_plain_path(rules, data.draw(histories(types, oddities)))


def test_adding_plain_numbers_calls_no_numpy():
    metrics = rlm.Metrics({"w": rlm.Window(5)})

    def add_many():
        for step in range(100):
            metrics.add({"a": 1.0, "b": {"w": step}}, weight=2, step=step)

    profile = cProfile.Profile()
    profile.runcall(add_many)
    assert not [function for function in pstats.Stats(profile).stats if "numpy" in str(function)]
    assert metrics.reduce() == {"a": 1, "b": {"w": 97}}


@given(st.lists(st.tuples(st.sampled_from(LAYOUTS[:2]), st.floats(-9, 9) | st.just(INF))))
def test_the_means_of_many_partials_equal_those_merged_one_by_one(drains):
    class Plain(rlm.Mean):
        pass

    def merged(mean):
        driver, worker = (rlm.Metrics({"b": rlm.Max(), "*": mean}) for _ in range(2))
        partials = []
        for index, (keys, value) in enumerate(drains):
            worker.add(dict.fromkeys(keys, value), weight=index)
            partials.append(pickled(worker.drain()))
        driver.merge(*partials)
        return driver.reduce()

    assert_same(merged(rlm.Mean()), merged(Plain()))


def test_numbers_of_any_type_stay_exact_while_the_keys_keep_changing():
    metrics, chooser, wanted = rlm.Metrics({"*": rlm.Sum()}), random.Random(0), {}
    for _ in range(1500):
        keys = chooser.sample(range(30), 3)
        tree = {f"k{key}": [2**53 + 1, np.float32(0.5), True][key % 3] for key in keys}
        metrics.add(tree)
        for key, value in tree.items():
            wanted[key] = wanted.get(key, 0) + np.array(value).item()
    assert repr(metrics.reduce()) == repr(wanted)


@pytest.mark.parametrize("weight", [None, 0.3])
def test_a_long_table_loses_no_more_digits_than_the_plain_path(weight):
    tree = {"lr": 3e-4, "time": 1.7e9 + 0.1}
    metrics = rlm.Metrics()
    for _ in range(10_000):
        metrics.add(tree, weight=weight)
    assert metrics.reduce() == pytest.approx(tree, rel=5e-15, abs=0)
