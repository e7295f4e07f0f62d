import functools
import json
import math
import os
import statistics
import warnings
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import rlmetrics as rlm
from rlmetrics import Moments
from rlmetrics._base import weights
from rlmetrics.testing import run_ranks, shards
from tests.support import INF, NAN, assert_same, pickled, shared_error

elements = st.floats(-1e3, 1e3) | st.sampled_from([NAN, NAN, INF, -INF])
flat = arrays(np.float64, st.integers(0, 20), elements=elements)
batches = arrays(
    np.float64, st.tuples(st.integers(0, 12), st.just(2), st.just(2)), elements=elements
)


def fields(moments):
    return [moments.count, moments.nans, moments.mean, moments.var(), moments.min, moments.max]


def numpy_fields(values, axis=None):
    padded = np.concatenate([values, np.full((1, *values.shape[1:]), NAN)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rest = [f(padded, axis=axis) for f in (np.nanmean, np.nanvar, np.nanmin, np.nanmax)]
    return [(values == values).sum(axis), np.isnan(values).sum(axis), *rest]


@given(st.tuples(flat, st.none()) | st.tuples(batches, st.just(0)), st.data())
def test_any_split_over_ranks_equals_numpy(case, data):
    values, axis = case
    values.flags.writeable = False
    parts = data.draw(shards(values))
    pooled = run_ranks(lambda c: Moments.of(parts[c.rank], axis=axis).allreduce(c), len(parts))
    assert pooled == [pooled[0]] * len(parts)
    assert_same(fields(pooled[0]), numpy_fields(values, axis))


@given(flat, flat, flat)
def test_merge_is_associative_with_an_identity(a, b, c):
    a, b, c = map(Moments.of, (a, b, c))
    assert Moments().merge(a) == a == a.merge(Moments())
    assert_same(fields(a.merge(b).merge(c)), fields(a.merge(b.merge(c))))


@pytest.mark.parametrize(("shape", "axis"), [((100_001,), None), ((9_001, 11), 0), ((130, 999), 0)])
def test_large_arrays_cross_blocks(shape, axis):
    random = np.random.default_rng(0)
    values = random.normal(5, 2, shape)
    values[random.random(shape) < 0.01] = NAN
    assert_same(fields(Moments.of(values, axis=axis)), numpy_fields(values, axis), 1e-12)


@given(st.lists(st.tuples(st.sampled_from([0, 0, 1e9, INF, NAN]), st.integers(1, 30)), min_size=1))
def test_the_fast_scan_equals_the_plain_one(stretches):
    noise = np.random.default_rng(0).normal
    values = np.concatenate([level + noise(size=size) for level, size in stretches])
    with mock.patch.object(weights, "BLOCK", 16):
        fast = Moments.of(values)
    assert_same(fields(fast), fields(Moments.of(values)), 1e-13)


def test_a_rank_with_no_data():
    results = run_ranks(lambda comm: rlm.nanmoments([[2, 4], []][comm.rank], comm), 2)
    assert [(result.n, result.mean) for result in results] == [(2, 3.0)] * 2


def test_too_few_values():
    assert_same(tuple(rlm.nanmoments([])), (0, NAN, NAN))
    assert_same(tuple(rlm.nanmoments([3])), (1, 3.0, NAN))
    assert rlm.nanmoments([3], ddof=0).std == 0
    assert math.isnan(rlm.nanmean([NAN]))


@pytest.mark.parametrize("value", [5, 0.1, 1e300, -7.7e-200])
def test_equal_rewards_standardize_to_zeros(value):
    assert rlm.standardize([value] * 7).tolist() == [0.0] * 7


def test_standardize_uses_the_pooled_moments():
    parts, pooled = [[1.0, NAN], [2.0, 6.0]], np.array([1.0, 2.0, 6.0])
    first, _ = run_ranks(lambda comm: rlm.standardize(parts[comm.rank], comm), 2)
    assert_same(first, np.array([-2 / pooled.std(), NAN]))
    assert_same(rlm.standardize(pooled, center=False), pooled / pooled.std())


def test_integer_extrema_are_exact():
    moments = Moments.of([2**63 + 1, -3]).merge(Moments.of(np.array([2**64 - 1], np.uint64)))
    assert (moments.min, moments.max) == (-3, 2**64 - 1)


def test_extreme_floats_keep_their_mean():
    assert Moments.of([1e308]).merge(Moments.of([-1e308])).mean == 0
    outlier_first = [Moments.of([1e15]), *[Moments.of(np.full(1000, 1e-3))] * 1000]
    mean = functools.reduce(Moments.merge, outlier_first).mean
    assert mean == pytest.approx((1e15 + 1000) / 1_000_001, rel=1e-14)


huge = st.sampled_from([1.7e308, -1.7e308, 1.6e308, -1e308, 1e200, 1.0, 0.0])


@given(st.lists(huge, min_size=1, max_size=20), st.data())
@example([1.7e308, 1.7e308, -1.7e308], None)
def test_a_sum_that_overflows_spoils_no_mean(values, data):
    parts = data.draw(shards(np.array(values))) if data else [np.array(values)]

    def rank(comm):
        own = parts[comm.rank]
        metrics = rlm.Metrics({"x": rlm.Stats()}, comm=comm)
        metrics.add({"x": own})
        stats = metrics.reduce()["x"]
        columns = Moments.of(np.stack([own, own * 0], axis=1), axis=0).allreduce(comm)
        weighted = rlm.nanmoments(own, comm, ddof=0, weight=np.full(len(own), 3))
        assert (columns.mean[1], columns.std()[1]) == (0, 0)
        means = [rlm.nanmean(own, comm), weighted.mean, stats["mean"], columns.mean[0]]
        return means, [weighted.std, stats["std"], columns.std()[0]]

    means, stds = run_ranks(rank, len(parts))[0]
    largest = max(map(abs, values))
    assert means == pytest.approx([statistics.mean(values)] * 4, abs=1e-14 * largest)
    overflows = largest > 1 and len(set(values)) > 1
    assert stds == pytest.approx([INF if overflows else statistics.pstdev(values)] * 3)


def test_weights_whose_sum_overflows_give_no_number():
    assert_same(tuple(rlm.nanmoments([1, 3], weight=[1e308, 1e308])), (2, NAN, NAN))


@pytest.mark.parametrize("groups", [None, [0]])
@pytest.mark.parametrize(("value", "weight"), [(1e200, 1), (1.7e308, 1), (0.1, 1e308)])
def test_standardize_refuses_a_variance_that_overflows(groups, value, weight):
    def rank(comm):
        rlm.standardize([value * (-1) ** comm.rank], comm, weight=weight, groups=groups)

    error = shared_error(rank, 2)
    assert isinstance(error, ValueError)
    assert "overflows" in str(error)


def test_moments_are_immutable_and_picklable():
    values = np.ones((2, 3))
    moments = Moments.of(values, axis=0)
    values[:] = moments.mean[:] = moments.min[:] = moments.count[:] = 9
    assert moments == Moments.of(np.ones((2, 3)), axis=0) == pickled(moments)
    assert moments != Moments.of(values, axis=0)
    with pytest.raises(AttributeError):
        moments.mean = 3


def test_bad_input_fails_every_rank():
    error = shared_error(lambda comm: rlm.nanmean([[1], ["x"]][comm.rank], comm), 2)
    assert isinstance(error, TypeError)
    assert "rank 1: values" in str(error)
    error = shared_error(lambda c: Moments.of(np.ones((1, 2 + c.rank)), axis=0).allreduce(c), 2)
    assert "rank 1: Moments of shape (3,)" in str(error)
    assert "ddof" in str(shared_error(lambda comm: rlm.nanmoments([1], comm, ddof=-comm.rank), 2))
    assert "eps" in str(shared_error(lambda comm: rlm.standardize([1], comm, eps=-comm.rank), 2))
    with pytest.raises(ValueError, match="axis"):
        Moments.of([[1]], axis=1)
    with pytest.raises(TypeError, match="Moments"):
        Moments().merge([1])


def reference_sets():
    """NIST's NumAcc sets, which follow a formula, and its others if a file of them is given."""
    sets = {"NumAcc1": {"values": [10000001.0, 10000003.0, 10000002.0], "mean": 10000002, "std": 1}}
    for number, whole in enumerate(["1", "1000000", "10000000"], 2):
        low, middle, high = (float(f"{whole}.{digit}") for digit in "123")
        sets[f"NumAcc{number}"] = {
            "values": [middle, *[low, high] * 500],
            "mean": middle,
            "std": 0.1,
        }
    if path := os.environ.get("NIST_UNIVARIATE_JSON"):
        sets |= json.loads(Path(path).read_text())
    return [pytest.param(data, id=name) for name, data in sets.items()]


def digits(got, certified):
    return min(15, -math.log10(max(abs(got - certified) / abs(certified), 1e-300)))


@pytest.mark.parametrize("data", reference_sets())
@pytest.mark.parametrize("seed", range(8))
def test_uneven_splits_keep_the_digits_of_numpy(data, seed):
    values = np.array(data["values"])
    parts = np.split(values, np.sort(np.random.default_rng(seed).integers(0, len(values), 6)))

    def both_ways(comm):
        metrics = rlm.Metrics({"*": rlm.Stats(ddof=1)}, comm=comm)
        metrics.add({"array": parts[comm.rank]})
        for value in parts[comm.rank].tolist():
            metrics.add({"scalars": value})
        return rlm.nanmoments(parts[comm.rank], comm)._asdict(), *metrics.reduce().values()

    for got in run_ranks(both_ways, len(parts))[0]:
        assert digits(got["mean"], data["mean"]) >= digits(values.mean(), data["mean"]) - 0.3
        assert digits(got["std"], data["std"]) >= digits(values.std(ddof=1), data["std"]) - 0.3


def test_one_value_at_a_time_loses_no_digits():
    values = (1e9 + np.random.default_rng(0).normal(size=2000)).tolist()
    merged = functools.reduce(Moments.merge, (Moments.of([value]) for value in values))
    exact = statistics.pvariance(map(Fraction, values))
    assert merged.var() == pytest.approx(float(exact), rel=1e-13)
