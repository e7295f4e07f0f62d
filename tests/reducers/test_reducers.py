import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.reducers.base import merge_all
from rlmetrics.testing import check_reducer, run_ranks, shards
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
def test_merging_many_at_once_equals_merging_pairs(reducer, values, data):
    parts = data.draw(shards(np.array(values)))
    partials = [reducer.partial(p, None) if len(p) else reducer.empty() for p in parts]
    partials = [reducer._with_worker(p, 0, data.draw(st.integers(1, 5))) for p in partials]
    paired = reducer.empty()
    for partial in partials:
        paired = reducer.merge(paired, partial)
    assert_same(reducer.result(merge_all(reducer, partials)), reducer.result(paired))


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


def test_stats_take_weights_as_frequencies():
    metrics = rlm.Metrics({"x": rlm.Stats(ddof=1)})
    metrics.add({"x": [1, 4, 99]}, weight=[3, 2, 0])
    metrics.add({"x": 6}, weight=4)
    pooled = np.repeat([1, 4, 6], [3, 2, 4])
    wanted = {"mean": pooled.mean(), "std": pooled.std(ddof=1), "min": 1, "max": 6, "count": 3}
    assert_same(metrics.reduce()["x"], wanted)


def test_weights_only_mask_the_other_reducers():
    rules = {"sum": rlm.Sum(), "last": rlm.Last(), "q": rlm.Quantiles(0.5), "cat": rlm.Concat()}
    result = rlm.reduce_towers([dict.fromkeys(rules, (1, 3, 9))], weights=[[5, 1, 0]], rules=rules)
    assert_same(result, {"sum": 4, "last": 3, "q": {"p50": 2.0}, "cat": np.array([1, 3, 9])})


def test_mean_over_the_first_axis():
    metrics = rlm.Metrics({"x": rlm.Mean(axis=0), "w": rlm.Window(2, of=rlm.Mean(axis=0))})
    metrics.add(dict.fromkeys("xw", ((1, NAN, NAN), (3, 4, NAN))))
    metrics.add(dict.fromkeys("xw", ((6, 7, 1), (INF, INF, INF))), weight=[[2, 2, 0], [0, 0, 0]])
    metrics.add({"x": [], "w": []})
    for key in "xw":
        with pytest.raises(ValueError, match=rf"'{key}': rows of shape \(2,\)"):
            metrics.add({key: [[1, 2]]})
    assert_same(metrics.reduce(), {"x": np.array([4, 6, NAN]), "w": np.array([5, 6, NAN])})
    assert metrics.skipped_nans == {"x": 3, "w": 3}


@given(st.lists(st.integers(0, 40), min_size=1), st.sampled_from([np.float32, np.int8, bool]))
def test_concat_keeps_order_and_dtype(lengths, dtype):
    arrays = [np.full((n, 2), index % 2, dtype) for index, n in enumerate(lengths)]
    (result,) = intervals(rlm.Concat(), [[], *arrays, []])
    np.testing.assert_array_equal(result, np.concatenate(arrays), strict=True)


def test_a_result_shares_nothing_with_the_standing_value():
    metrics = rlm.Metrics({"a": rlm.Lifetime(rlm.Concat()), "b": rlm.Window(3, of=rlm.Concat())})
    metrics.add({"a": [1], "b": [1]})
    for result in metrics.reduce().values():
        result[:] = 9
    assert metrics.reduce() == {"a": 1, "b": 1}


def test_rate_is_over_the_longest_ranks_interval():
    def rank(comm):
        clock = Clock()
        metrics = rlm.Metrics({"n": rlm.Rate()}, comm=comm, clock=clock)
        metrics.add({} if comm.rank else {"n": 8})
        clock.now = [1, 4][comm.rank]
        return metrics.reduce()

    assert run_ranks(rank, 2) == [{"n": 2}] * 2


def test_rate_when_no_time_passed():
    metrics = rlm.Metrics({"n": rlm.Rate()}, clock=Clock())
    metrics.add({"n": 8})
    assert_same(metrics.reduce(), {"n": NAN})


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


def test_rate_adds_up_the_intervals_of_one_worker():
    clock, rules, partials = Clock(), {"n": rlm.Rate()}, []
    workers = [rlm.Metrics(rules, clock=clock) for _ in range(2)]
    for clock.now in range(1, 11):
        for worker in workers:
            worker.add({"n": 100})
            partials.append(worker.drain())
    late_driver = rlm.Metrics(rules, clock=clock)
    late_driver.merge(*partials)
    assert late_driver.reduce() == {"n": 200}
    workers[0].merge(partials[0])
    clock.now += 1
    assert workers[0].reduce() == {"n": 50}


@pytest.mark.parametrize("size", range(2, 30))
def test_weights_that_add_up_to_ddof_give_no_deviation(size):
    result = rlm.reduce_towers([{"x": range(size)}], weights=[1], rules={"x": rlm.Stats(ddof=1)})
    assert np.isnan(result["x"]["std"])


@pytest.mark.parametrize("of", [rlm.Concat(), rlm.Mean(axis=0)], ids=repr)
@pytest.mark.parametrize("standing", [rlm.Lifetime, lambda of: rlm.Window(9, of)])
def test_rows_that_clash_with_a_standing_value_are_refused_as_they_come(standing, of):
    metrics, worker = (rlm.Metrics({"x": standing(of)}) for _ in range(2))
    metrics.add({"x": [[1, 2]]})
    before = metrics.reduce()
    metrics.add({"loss": 1.0})
    worker.add({"x": [[1, 2, 3]]})
    for call in (lambda: metrics.merge(worker.drain()), lambda: metrics.add({"x": [1]})):
        with pytest.raises(ValueError, match=r"'x'.* cannot join rows of shape \(2,\)"):
            call()
    metrics.add({"x": []})
    assert_same(metrics.reduce(), {**before, "loss": 1.0})


@pytest.mark.parametrize("merges", [False, True])
def test_a_masked_value_has_no_say_in_the_shape_of_rows(merges):
    metrics, worker = (rlm.Metrics({"x": rlm.Mean(axis=0)}) for _ in range(2))
    metrics.add({"x": 1.0}, weight=0)
    (worker if merges else metrics).add({"x": [[1.0, 2.0]]})
    metrics.merge(worker.drain())
    with pytest.raises(ValueError, match="cannot join rows"):
        metrics.add({"x": 1.0})
    assert metrics.reduce()["x"].tolist() == [1, 2]


@pytest.mark.parametrize("infinity", [INF, -INF])
def test_an_ema_shows_an_infinity_once(infinity):
    metrics = rlm.Metrics({"x": rlm.Ema(0.5)})
    results = []
    for value in (1, infinity, 3):
        metrics.add({"x": value})
        results.append(metrics.reduce()["x"])
    assert results == [1, infinity, 2]
