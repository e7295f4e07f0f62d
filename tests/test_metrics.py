import asyncio
import contextlib
import copy
import inspect
import pickle
import random
import re
import threading
import time
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import metric_trees, run_ranks, shards
from tests.support import INF, NAN, Clock, Counting, CutOffComm, assert_same, pickled, shared_error


def over_ranks(calls_by_rank, rules=None):
    def rank(comm):
        metrics = rlm.Metrics(rules, comm=comm)
        for tree in calls_by_rank[comm.rank]:
            metrics.add(tree)
        return metrics.reduce()

    results = run_ranks(rank, len(calls_by_rank))
    assert len(set(map(repr, results))) == 1
    return results[0]


def pooled_by_numpy(trees, key=None):
    given = [tree for tree in trees if tree is not None]
    if not given or isinstance(given[0], str):
        return given[-1] if given else None
    if isinstance(given[0], dict):
        keys = dict.fromkeys(key for tree in given for key in tree)
        results = {key: pooled_by_numpy([tree.get(key) for tree in given], key) for key in keys}
        return {key: result for key, result in results.items() if result != {}}
    arrays = [array[array == array] for array in map(np.ravel, given)]
    kinds = {array.dtype.kind for array in arrays if array.size}
    exact = key in ("min_q", "max_q", "len_max") and kinds and "f" not in kinds
    values = np.concatenate([np.ravel(leaf).astype(float) for leaf in [*given, NAN]])
    oracle = {"min_q": np.nanmin, "max_q": np.nanmax, "len_max": np.nanmax}.get(key, np.nanmean)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (int if exact else float)(oracle(values))


@given(st.lists(metric_trees(), max_size=8), st.data())
def test_any_split_over_ranks_equals_numpy(trees, data):
    before = copy.deepcopy(trees)
    assert_same(over_ranks(data.draw(shards(trees))), pooled_by_numpy([{}, *trees]))
    assert repr(trees) == repr(before)


@given(st.lists(metric_trees(), max_size=8), st.data())
def test_drains_merge_in_any_grouping(trees, data):
    def drained(calls=(), partials=()):
        metrics = rlm.Metrics()
        for tree in calls:
            metrics.add(tree)
        metrics.merge(*partials)
        return pickled(metrics.drain())

    partials = [drained(calls) for calls in data.draw(shards(trees))]
    before = pickle.dumps(partials)
    driver = rlm.Metrics()
    for group in data.draw(shards(partials)):
        driver.merge(drained(partials=group), drained())
    assert_same(driver.reduce(), pooled_by_numpy([{}, *trees]))
    assert pickle.dumps(partials) == before


@given(st.lists(st.floats(-1e3, 1e3), max_size=40), st.data())
def test_any_split_over_threads_equals_numpy(values, data):
    parts, metrics = data.draw(shards(values)), rlm.Metrics()
    run_ranks(lambda comm: [metrics.add({"x": value}) for value in parts[comm.rank]], len(parts))
    assert_same(metrics.reduce(), {"x": np.mean(values)} if values else {})


def test_no_value_is_lost_to_a_concurrent_reduce():
    metrics = rlm.Metrics({"n": rlm.Sum()})

    def work(comm):
        if comm.rank:
            return [metrics.add({"n": 1}) for _ in range(20_000)] and 0
        return sum(metrics.reduce().get("n", 0) for _ in range(300))

    assert sum(run_ranks(work, 4)) + metrics.reduce()["n"] == 60_000


def test_extrema_are_not_averaged():
    ranks = [[{"max_q": 2, "len_max": 2}], [{"max_q": 7, "len_max": 7}]]
    assert over_ranks(ranks) == {"max_q": 7, "len_max": 7}


def test_no_mean_of_means():
    assert over_ranks([[{"x": [1, 1, 1]}], [{"x": [5]}]]) == {"x": 2}


def test_no_mean_of_rates():
    metrics = rlm.Metrics()
    for seconds in (0.001, 1):
        metrics.add({"rate": 1 / seconds}, weight=seconds)
    assert metrics.reduce()["rate"] == pytest.approx(2 / 1.001)


def test_ranks_need_not_log_the_same_keys():
    result = over_ranks([[{"a": 1}, {"b": 2}], [{"c": 5}, {"a": 3}], []])
    assert list(result.items()) == [("a", 2), ("b", 2), ("c", 5)]


def test_skipped_nans_of_all_ranks():
    def rank(comm):
        metrics = rlm.Metrics({"kept": rlm.Concat()}, comm=comm)
        metrics.add({"p": {"loss": NAN}, "q": [NAN, 1, NAN], "fine": 1, "kept": NAN})
        metrics.add({"p": {"loss": NAN}}, weight=0)
        first = metrics.reduce(), metrics.skipped_nans
        return *first, metrics.reduce(), metrics.skipped_nans

    result = {"p": {"loss": NAN}, "q": 1.0, "fine": 1.0, "kept": np.array([NAN, NAN])}
    assert_same(run_ranks(rank, 2)[1], (result, {"p/loss": 2, "q": 4}, {}, {}))


@pytest.mark.parametrize(
    ("calls", "mean"),
    [
        ([([1, NAN, 4], [2, 5, 1])], 2),
        ([(1, 2), (NAN, 5), (4, 1)], 2),
        ([([[1, 9], [3, 9]], [[1, 0]])], 2),
        ([([1, INF], [True, False]), (INF, 0)], 1),
        ([([0, 0, 0, 0], 1), (6, np.array(2))], 4),
        ([([0, 0], None), (6, None)], 2),
        ([(5, 0)], NAN),
        ([([], 3)], NAN),
        ([(INF, 1), (1, 1)], INF),
        ([(INF, 1), (-INF, 1)], NAN),
    ],
)
def test_weighted_means(calls, mean):
    metrics = rlm.Metrics()
    for value, weight in calls:
        metrics.add({"x": value}, weight=weight)
    assert_same(metrics.reduce(), {"x": mean * 1.0})


def test_the_axis_of_a_mask_is_never_guessed():
    with pytest.raises(ValueError, match=r"'x'.*\(2, 2\).*weight.*\(2,\)"):
        rlm.Metrics().add({"x": [[1, 9], [3, 9]]}, weight=[1, 0])


@pytest.mark.parametrize("reducer", [rlm.Mean(), rlm.Concat(), rlm.Window(9), rlm.Mean(axis=0)])
def test_a_reused_dict_or_buffer_counts_twice(reducer):
    metrics, tree = rlm.Metrics({"*": reducer}), {"number": 1.0, "buffer": np.ones((1, 1))}
    metrics.add(tree)
    tree["number"] = tree["buffer"][:] = 3.0
    metrics.add(tree)
    tree["number"] = tree["buffer"][:] = 99.0
    assert [np.mean(result) for result in metrics.reduce().values()] == [2, 2]


def test_none_and_strings():
    ranks = [[{"a": None, "b": None, "c": None, "s": "x"}], [{"c": {"d": 1}, "a": 4, "s": "y"}]]
    wanted = {"a": 4.0, "b": None, "c": {"d": 1.0}, "s": "y"}
    assert repr(over_ranks(ranks, {"s": rlm.Sum()})) == repr(wanted)
    assert repr(over_ranks([ranks[0] + ranks[1]])) == repr(wanted)


def test_keys_come_in_this_intervals_order():
    metrics = rlm.Metrics({"n": rlm.Sum(), "m": rlm.Sum()})
    metrics.add({"m": 1, "n": 1, "gone": 1})
    metrics.reduce()
    metrics.add({"loss": 1, "n": 1})
    assert list(metrics.reduce().items()) == [("loss", 1), ("n", 1), ("m", 0)]


def cycle(container):
    container[0] = container
    return container


@pytest.mark.parametrize(
    ("tree", "options", "error", "words"),
    [
        ({"bad": object()}, {}, TypeError, "'bad'"),
        ({"bad": {1, 2}}, {}, TypeError, "'bad'"),
        ({"bad": b"12"}, {}, TypeError, "'bad'"),
        ({"bad": ["1", "2"]}, {}, TypeError, "'bad'"),
        ({"bad": np.datetime64(1, "ns")}, {}, TypeError, "'bad'"),
        ({"bad": np.timedelta64(1, "ns")}, {}, TypeError, "'bad'"),
        ({"bad": [[1, 2], [3]]}, {}, ValueError, "'bad'.*ragged"),
        ({"a": {"bad": 1j}}, {}, TypeError, "'a/bad'"),
        ({"bad": np.ones(2, complex)}, {}, TypeError, "'bad'"),
        ({"bad": cycle({})}, {}, ValueError, "'bad/.*64 levels"),
        ({"bad": cycle([0])}, {}, ValueError, "'bad'.*contain itself"),
        ({"y": {"z": 1}}, {}, ValueError, "'y'.*number.*dict"),
        ({"a": 1}, {}, ValueError, "'a'.*dict.*number"),
        ({"y": "text"}, {}, ValueError, "'y'.*number.*string"),
        ({"a/b": 1}, {}, ValueError, "name 'a/b'"),
        ({"7": 1}, {}, ValueError, "name '7'"),
        ({7.0: 1}, {}, TypeError, "str or int"),
        ({"td": np.ones((1, 2))}, {}, ValueError, r"'td'.*shape \(2,\)"),
        ({}, {"weight": -1}, ValueError, "weight"),
        ({}, {"weight": NAN}, ValueError, "weight"),
        ({}, {"weight": [INF]}, ValueError, "weight"),
        ({}, {"weight": "2"}, TypeError, "weight"),
        ({}, {"weight": [1, 2]}, ValueError, "'x'.*shape"),
        ({}, {"step": 1.5}, ValueError, "step"),
        ({}, {"step": 2**70}, ValueError, "step"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tree, options, error, words):
    metrics = rlm.Metrics({"td": rlm.Concat()})
    metrics.add({"x": 1.0, "y": 1.0, "a": {"b": 1.0}, 7: 1.0, "td": [1]})
    with pytest.raises(error, match=words):
        metrics.add({"x": 50.0, "new": [NAN], "td": [2], **tree}, **options)
    metrics.add({"x": 3.0, "new": {"fine": 1}})
    wanted = {"x": 2.0, "y": 1.0, "a": {"b": 1.0}, 7: 1.0, "td": np.array([1])}
    wanted["new"] = {"fine": 1.0}
    assert_same(metrics.reduce(), wanted)
    assert metrics.skipped_nans == {}


@pytest.mark.parametrize(
    ("trees", "words"),
    [
        ([{"loss": 1}, {}, {"loss": {"a": 1}}], "'loss'.*number.*rank 0.*dict.*rank 2"),
        ([{}, {"loss": "a"}, {"loss": 1}], "'loss'.*string.*rank 1.*number.*rank 2"),
        ([{"a/b": 1}, {"a": {"b": 2}}], "name 'a/b'"),
        ([{"td": [[1]]}, {"td": [[1, 2]]}, {"td": [[1]]}], r"'td'.*rank 1.*shape \(2,\)"),
    ],
)
def test_clashes_between_ranks_fail_all_until_drained(trees, words):
    def clash(comm):
        metrics = rlm.Metrics({"td": rlm.Concat()}, comm=comm)
        metrics.add({**trees[comm.rank], "x": comm.rank})
        try:
            metrics.reduce()
        finally:
            if comm.rank < len(trees) - 1:
                metrics.drain()
            assert metrics.reduce()["x"] == len(trees) - 1

    assert re.search(words, str(shared_error(clash, len(trees))))


def test_rules_may_differ_only_where_no_key_is_affected():
    def rank(key, comm):
        metrics = rlm.Metrics({"x": rlm.Sum()} if comm.rank else None, comm=comm)
        metrics.add({key: 1} if comm.rank else {})
        return metrics.reduce()

    assert run_ranks(lambda comm: rank("y", comm), 2) == [{"y": 1}] * 2
    error = shared_error(lambda comm: rank("x", comm), 2)
    assert re.search("'x'.*Mean.*rank 0.*Sum.*rank 1", str(error))


def test_a_bad_merge_changes_nothing():
    def partial(tree, rules=None):
        worker = rlm.Metrics(rules)
        worker.add(tree)
        return worker.drain()

    driver, good = rlm.Metrics(), partial({"x": 9})
    driver.add({"x": 1})
    with pytest.raises(TypeError, match="drain"):
        driver.merge([good])
    with pytest.raises(ValueError, match=r"'x'.*number.*dict"):
        driver.merge(good, partial({"x": {"y": 1}}))
    with pytest.raises(ValueError, match=r"Mean.*Max.*partial 1"):
        driver.merge(good, partial({"x": 1}, {"x": rlm.Max()}))
    assert driver.reduce() == {"x": 1}


def test_values_stay_in_order_when_the_communicator_fails():
    class Flaky(CutOffComm):
        def allgather(self, obj):
            # Another thread adds while this one waits, so it must not be locked out.
            tree = {"td": [2], "last": 2, "n": 2}
            adder = threading.Thread(target=metrics.add, args=(tree,))
            adder.start()
            adder.join()
            self.allgather = lambda obj: [obj]
            raise ConnectionError("the link is down")

    clock = Clock()
    rules = {"td": rlm.Concat(), "last": rlm.Last(), "n": rlm.Rate()}
    metrics = rlm.Metrics(rules, comm=Flaky(0, 1), clock=clock)
    metrics.add({"td": [1], "last": 1, "n": 4, "shape": 1})
    clock.now = 1
    with pytest.raises(ConnectionError):
        metrics.reduce()
    clock.now = 2
    assert_same(metrics.reduce(), {"td": np.array([1, 2]), "last": 2, "n": 3.0, "shape": 1.0})


def test_peek_changes_nothing_and_local_does_not_communicate():
    def rank(comm):
        counting = Counting(comm)
        metrics = rlm.Metrics(
            {"n": rlm.Lifetime(), "c": rlm.Concat()}, comm=counting, clock=Clock()
        )
        metrics.add({"n": 10})
        metrics.reduce()
        metrics.add({"n": 1 + comm.rank, "c": [comm.rank], "kl": [comm.rank, NAN]})
        before, local, pooled = metrics.state_dict(), metrics.peek(local=True), metrics.peek()
        assert (counting.calls, metrics.skipped_nans, metrics.state_dict()) == (2, {}, before)
        assert_same(pooled, {"n": 23, "c": np.array([0, 1]), "kl": 0.5})
        pooled["c"][:] = 9
        assert metrics.reduce()["c"].tolist() == [0, 1]
        return local["n"], local["kl"]

    assert run_ranks(rank, 2) == [(21, 0), (22, 1)]


def test_timer():
    clock = Clock()
    metrics = rlm.Metrics({"*": rlm.Concat()}, clock=clock)
    timer = metrics.timer("t")
    assert isinstance(timer, rlm.Timer)

    @metrics.timer("f")
    def countdown(n):
        clock.now += 1
        return n and countdown(n - 1)

    @metrics.timer("co")
    async def coroutine():
        clock.now += 5

    with timer:
        countdown(1)
    with pytest.raises(StopIteration), timer:
        coroutine().send(None)
    seconds = {name: list(times) for name, times in metrics.reduce().items()}
    assert seconds == {"f": [1, 2], "t": [2, 5], "co": [5]}
    with pytest.raises(TypeError, match="str or int"):
        metrics.timer(countdown)


def test_coroutines_may_overlap_in_one_timer():
    async def work():
        with timer:
            await asyncio.sleep(0)

    clock = Clock()
    metrics = rlm.Metrics({"t": rlm.Concat()}, clock=clock)
    timer, first, second = metrics.timer("t"), work(), work()
    for clock.now, coroutine in zip([0, 2, 3, 5], [first, second] * 2):
        with contextlib.suppress(StopIteration):
            coroutine.send(None)
    with contextlib.ExitStack() as stack:  # It enters and leaves from two frames.
        stack.enter_context(timer)
        clock.now += 1
    assert metrics.reduce()["t"].tolist() == [3, 3, 1]


def test_the_default_clock_resolves_a_short_timer():
    clock = inspect.signature(rlm.Metrics).parameters["clock"].default
    assert time.get_clock_info(clock.__name__).resolution < 1e-5


def test_repr_shows_the_rule_of_a_key_that_was_none_before():
    metrics = rlm.Metrics()
    metrics.add({"max_q": None, "empty": None})
    metrics.add({"max_q": 1})
    assert repr(metrics) == "Metrics({'max_q': Max(), 'empty': None})"


def test_repr_and_reset():
    metrics = rlm.Metrics({"r": rlm.Window(3)})
    metrics.add({"r": 1})
    metrics.reduce()
    metrics.add({"q": {"max": 1}, "s": "a"})
    assert repr(metrics) == "Metrics({'q/max': Max(), 's': text, 'r': Window(3, of=Mean())})"
    metrics.reset()
    assert metrics.reduce() == {}


@pytest.mark.timeout(30)
def test_a_call_from_inside_a_call_raises_also_while_another_thread_waits_to_reduce():
    def try_every_call():
        calls = metrics.state_dict, metrics.reduce, metrics.peek, metrics.drain
        for call in (*calls, lambda: metrics.add({})):
            with pytest.raises(RuntimeError, match="signal handler"):
                call()

    class Interrupting:
        """Stands in for a signal handler that runs in the middle of `add`."""

        def __array__(self, dtype=None, copy=None):
            try_every_call()
            other.start()
            other.join(0.2)
            assert other.is_alive()
            try_every_call()
            return np.ones(1)

    metrics = rlm.Metrics()
    results = []
    other = threading.Thread(target=lambda: results.append(metrics.reduce()), daemon=True)
    metrics.add({"x": Interrupting()})
    other.join()
    assert results == [{"x": 1}]


def test_keys_keep_their_order_in_a_long_interval():
    metrics, keys = rlm.Metrics(), [f"k{index}" for index in range(60)]
    metrics.add(dict.fromkeys(keys[::-1], 1.0))
    metrics.reduce()
    for count in range(1, 61):
        metrics.add(dict.fromkeys(keys[:count], 1.0))
    assert list(metrics.reduce()) == keys


def test_slips_that_would_give_a_wrong_number():
    metrics = rlm.Metrics()
    with pytest.raises(TypeError, match="mapping"):
        metrics.add(metrics.drain())
    with pytest.raises(TypeError, match="generator"):
        metrics.timer("t")(lambda: (yield))


def test_a_key_may_change_its_kind_or_place_between_intervals():
    metrics = rlm.Metrics()
    trees = [{"a": 1.0}, {"a": {"b": 2.0}}, {"a/b": 3.0}, {"a": "text"}, {"a": None}, {1: 4.0}]
    for tree in 2 * [*trees, {"1": 5.0}]:
        metrics.add(tree)
        metrics.add(tree)
        assert repr(metrics.reduce()) == repr(tree)


def test_a_merge_may_bring_another_kind_of_a_key_that_has_gone():
    driver = rlm.Metrics()
    driver.add({"a": 1})
    driver.reduce()
    worker = rlm.Metrics()
    worker.add({"a": {"b": 2}})
    driver.merge(worker.drain())
    assert driver.reduce() == {"a": {"b": 2}}


def test_idle_standing_keys_keep_the_order_in_which_they_first_came():
    metrics = rlm.Metrics({"*": rlm.Lifetime()})
    for key in "ab":
        metrics.add({key: 1})
        metrics.reduce()
    assert list(metrics.reduce()) == ["a", "b"]


def test_a_reduce_that_fails_on_all_ranks_can_be_retried_after_one_has_reset():
    def rank(comm):
        metrics = rlm.Metrics(comm=comm)
        metrics.reduce()
        if comm.rank:
            metrics.reset()
        metrics.add({"x": "text" if comm.rank else 1})
        with pytest.raises(ValueError, match="'x'"):
            metrics.reduce()
        if not comm.rank:
            metrics.drain()
        return metrics.reduce()

    assert run_ranks(rank, 2) == [{"x": "text"}] * 2


@pytest.mark.parametrize("late", [{"loss": {"policy": 1}}, {"rows": [[1, 2, 3]]}])
def test_a_key_keeps_its_kind_and_shape_until_the_reduce_has_ended(late):
    class Slow(CutOffComm):
        def allgather(self, obj):
            with pytest.raises(ValueError, match=repr(next(iter(late)))):
                run_ranks(lambda _: metrics.add(late), 1)
            return [obj]

    metrics = rlm.Metrics({"rows": rlm.Concat()}, comm=Slow(0, 1))
    metrics.add({"loss": 1, "rows": [[1, 2]]})
    metrics.reduce()
    metrics.add(late)
    assert metrics.peek(local=True).keys() == late.keys()


@pytest.mark.parametrize("weight", [None, 0.3])
def test_a_long_interval_keeps_its_digits(weight):
    tree = {"lr": 3e-4, "time": 1.7e9 + 0.1}
    metrics = rlm.Metrics()
    for _ in range(30_000):
        metrics.add(tree, weight=weight)
    assert metrics.reduce() == pytest.approx(tree, rel=5e-15, abs=0)


def test_numbers_of_any_type_stay_exact_while_the_keys_keep_changing():
    metrics = rlm.Metrics({"*": rlm.Sum()})
    chooser = random.Random(0)
    wanted = {}
    for _ in range(1500):
        keys = chooser.sample(range(30), 3)
        tree = {f"k{key}": [2**53 + 1, np.float32(0.5), True][key % 3] for key in keys}
        metrics.add(tree)
        for key, value in tree.items():
            wanted[key] = wanted.get(key, 0) + np.array(value).item()
    assert repr(metrics.reduce()) == repr(wanted)


@pytest.mark.parametrize("key", [1.0, True])
def test_a_known_int_key_is_not_found_by_a_float_or_a_bool(key):
    metrics = rlm.Metrics()
    for _ in range(2):
        metrics.add({1: 1.0, 2: {1: 1.0}, "a": {1: {"b": 1.0}}})
    for tree in ({key: 1.0}, {"a": {key: {"b": 1.0}}}):
        with pytest.raises(TypeError, match="str or int"):
            metrics.add(tree)
