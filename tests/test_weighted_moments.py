"""`weight=` and `ddof=`, against numpy on the pooled values, each as often as it weighs."""

import math
import tracemalloc
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import rlmetrics as rlm
from rlmetrics._base import weights
from rlmetrics._base.arrays import BLOCK
from rlmetrics.testing import run_ranks, shards
from tests.support import INF, NAN, Counting, assert_same, need, shared_error

FUNCTIONS = [rlm.nanmean, rlm.nanmoments, rlm.standardize]
each_function = pytest.mark.parametrize("function", FUNCTIONS)


def converter(framework):
    if framework == "torch":
        return need("torch").tensor
    if framework == "jax":
        return need("jax.numpy").asarray
    return np.asarray


@st.composite
def padded_batches(draw, dtype, offsets):
    """Values of shape (rows, 3), and whole weights that broadcast to them. The padding is junk."""
    rows = draw(st.integers(0, 8))
    quarters = st.integers(-400, 400).map(lambda number: number / 4)
    values = draw(arrays(np.float64, (rows, 3), elements=quarters | st.just(NAN)))
    largest = draw(st.sampled_from([1, 4]))
    shape = rows, draw(st.sampled_from([3, 3, 1]))
    weight = draw(arrays(np.int64, shape, elements=st.integers(0, largest)))
    junk = draw(arrays(np.float64, (rows, 3), elements=st.sampled_from([NAN, INF, -INF, 1e30])))
    values = np.where(weight == 0, junk, values + draw(st.sampled_from(offsets)))
    weight_types = [np.int64, np.float32, bool] if largest == 1 else [np.int64, np.float32]
    return values.astype(dtype), weight.astype(draw(st.sampled_from(weight_types)))


def by_numpy(values, weight, ddof):
    """What the three functions give in one process."""
    repeats = np.where(np.isnan(values), 0, weight).astype(int)
    pooled = np.repeat(values.astype(np.float64).ravel(), repeats.ravel())
    mean = pooled.mean() if len(pooled) else NAN
    std = pooled.std(ddof=ddof) if len(pooled) > ddof else NAN
    scaled = np.where(weight == 0, 0, (values.astype(np.float64) - mean) / np.fmax(std, 1e-8))
    return mean, (np.count_nonzero(repeats), mean, std), scaled


@pytest.mark.parametrize(
    ("framework", "dtype", "offsets"),
    [
        ("numpy", np.float64, [0, 1e9]),
        ("torch", np.float64, [0, 1e9]),
        pytest.param("jax", np.float32, [0, 1e6], marks=pytest.mark.slow),
    ],
)
def test_any_split_equals_pooled_numpy(framework, dtype, offsets):
    convert = converter(framework)

    @given(padded_batches(dtype, offsets), st.integers(0, 1), st.data())
    def check(batch, ddof, data):
        values, weight = batch
        rows = data.draw(shards(np.arange(len(values))))

        def rank(comm):
            comm = Counting(comm)
            own = convert(values[rows[comm.rank]])
            own_weight = convert(weight[rows[comm.rank]])
            mean = rlm.nanmean(own, comm, weight=own_weight)
            moments = rlm.nanmoments(own, comm, ddof=ddof, weight=own_weight)
            scaled = rlm.standardize(own, comm, ddof=ddof, weight=own_weight)
            assert comm.calls == 3
            return mean, tuple(moments), scaled

        means, moments, scaled = zip(*run_ranks(rank, len(rows)))
        wanted_mean, wanted_moments, wanted_scaled = by_numpy(values, weight, ddof)
        assert_same(means, (wanted_mean,) * len(rows), 1e-14)
        assert_same(moments, (wanted_moments,) * len(rows))
        assert_same(moments, (moments[0],) * len(rows), tolerance=0)
        # A mean near 1e9 is rounded to 1e-7, in numpy too.
        assert_same(np.concatenate(scaled), wanted_scaled, floor=1e-5)

    check()


@given(padded_batches(np.float64, [0, 1e9]), st.integers(0, 1), st.integers(1, 7))
def test_small_blocks_change_nothing(batch, ddof, block):
    values, weight = batch
    with mock.patch.object(weights, "BLOCK", block):
        got = rlm.nanmoments(values, ddof=ddof, weight=weight)
    assert_same(tuple(got), by_numpy(values, weight, ddof)[1])


@given(array_shapes(max_dims=4, max_side=5), st.sampled_from([1, 7, 40]), st.data())
def test_a_view_is_read_row_by_row(shape, block, data):
    array = np.arange(math.prod(shape)).reshape(shape)
    view = array.transpose(data.draw(st.permutations(range(len(shape)))))
    view = view[tuple(data.draw(st.slices(size)) for size in view.shape)]
    rules = {"x": rlm.Window(1000, rlm.Sum()), "last": rlm.Last()}
    with mock.patch.object(weights, "BLOCK", block):
        assert rlm.nanmoments(view, weight=view % 2).n == np.count_nonzero(view % 2)
        result = rlm.reduce_towers([dict.fromkeys(rules, view)], rules=rules)
    assert_same(result, {"x": int(view.sum()), "last": view.flat[-1] if view.size else NAN})


fractional = st.just(0.0) | st.floats(0.01, 5)
any_weight = st.none() | fractional | st.lists(fractional, min_size=3, max_size=3)
any_values = st.lists(st.floats(-9, 9) | st.sampled_from([NAN, INF]), min_size=3, max_size=3)


@given(st.lists(st.tuples(any_values, any_weight), min_size=1, max_size=3), st.integers(0, 2))
def test_a_weight_means_what_it_means_in_add(calls, ddof):
    def rank(comm):
        values, weight = calls[comm.rank]
        metrics = rlm.Metrics({"x": rlm.Stats(ddof)}, comm=comm)
        metrics.add({"x": values}, weight=weight)
        stats = metrics.reduce()["x"]
        got = rlm.nanmoments(values, comm, ddof=ddof, weight=weight)
        assert_same(tuple(got), (stats["count"], stats["mean"], stats["std"]))

    run_ranks(rank, len(calls))


def test_masked_whitening():
    values = [[[1, 2, 99]], np.empty((0, 3)), [[6, NAN, 99]]]
    masks = [[[1, 1, 0]], np.empty((0, 3)), [[1, 0, 0]]]
    first, second, third = run_ranks(
        lambda comm: rlm.standardize(values[comm.rank], comm, weight=masks[comm.rank]), 3
    )
    assert first.round(3).tolist() == [[-0.926, -0.463, 0]]
    assert second.shape == (0, 3)
    assert third.round(3).tolist() == [[1.389, 0, 0]]


def test_the_sample_deviation():
    assert rlm.standardize([1, 2, 6], ddof=1)[-1].round(3) == 1.134
    assert rlm.standardize([3], ddof=1).tolist() == [0]


def test_token_means():
    assert rlm.nanmean([[1, 9], [3, 5]], weight=[[1, 0], [1, 1]]) == 3


def test_a_number_is_shared_among_a_rank_s_values():
    values = [[1, 3], 10, [INF, 5]]
    shared = [2, 6, 0]
    moments = run_ranks(lambda c: rlm.nanmoments(values[c.rank], c, weight=shared[c.rank]), 3)
    pooled = np.array([1, 3, *[10] * 6])
    assert_same(tuple(moments[0]), (3, pooled.mean(), pooled.std(ddof=1)))
    scaled = run_ranks(lambda c: rlm.standardize(values[c.rank], c, weight=shared[c.rank]), 3)
    assert_same(scaled[1], np.array((10 - pooled.mean()) / pooled.std()))
    assert scaled[2].tolist() == [0, 0]


@pytest.mark.parametrize("weight", [[0.25, 0.25], [0.5, 0.5], [Fraction(1, 3), Fraction(2, 3)]])
def test_weights_are_frequencies(weight):
    assert math.isnan(rlm.nanmoments([1, 3], weight=weight).std)
    assert rlm.nanmoments([1, 3], ddof=0, weight=weight).std > 0
    assert rlm.standardize([3, 3], ddof=1, weight=weight).tolist() == [0, 0]
    error = shared_error(lambda c: rlm.standardize([c.rank], c, ddof=1, weight=weight[c.rank]), 2)
    assert isinstance(error, ValueError)
    assert "pass ddof=0" in str(error)


@pytest.mark.parametrize("center", [True, False])
def test_padding_is_zero_whatever_the_rest_is(center):
    def scaled(values, weight):
        return rlm.standardize(values, center=center, ddof=1, weight=weight)

    assert_same(scaled([NAN, INF, 5], [0, 0, 0]), np.zeros(3))
    assert_same(scaled([NAN, INF], [1, 0]), np.array([NAN, 0]))
    assert_same(scaled([INF, 1, 5], [1, 1, 0]), np.array([NAN, NAN, 0]))
    assert_same(scaled(NAN, 0), np.array(0.0))


def test_only_dividing():
    scaled = rlm.standardize([1, 3, 9], center=False, weight=[1, 1, 0])
    assert scaled.tolist() == [1, 3, 0]


@each_function
def test_the_arguments_are_not_changed(function):
    values = np.arange(3.0 * BLOCK) % 7
    mask = values > 1
    values.flags.writeable = False
    mask.flags.writeable = False
    assert_same(function(values, weight=mask), function(values, weight=mask.astype(float)))


@each_function
@pytest.mark.parametrize(
    "bad", [-1, NAN, INF, [1, -1], [1, NAN], [1, 1, 1], [[1, 1]], "2", [1, 2j]]
)
def test_a_bad_weight_on_one_rank_raises_the_error_of_add_on_all(function, bad):
    with pytest.raises((TypeError, ValueError)) as of_add:
        rlm.Metrics().add({"values": [1, 2]}, weight=bad)
    error = shared_error(lambda comm: function([1, 2], comm, weight=[1, bad, None][comm.rank]), 3)
    assert type(error) is of_add.type
    words = str(of_add.value).replace("'values'", "values")
    assert str(error) == f"{function.__name__} failed on rank 1: {words}"


@pytest.mark.parametrize("function", [rlm.nanmoments, rlm.standardize])
@pytest.mark.parametrize("bad", [-1, 0.5, "1"])
def test_a_bad_ddof_on_one_rank_raises_on_all(function, bad):
    error = shared_error(lambda comm: function([1, 2], comm, ddof=[1, bad][comm.rank]), 2)
    assert "rank 1: ddof" in str(error)


@each_function
def test_tensors_with_a_graph_and_lists_of_them(function):
    torch = need("torch")
    values = torch.tensor([1.0, 2.0, 6.0, NAN], dtype=torch.bfloat16, requires_grad=True)
    mask = torch.tensor([1, 1, 1, 0])
    wanted = function([1, 2, 6, NAN], weight=[1, 1, 1, 0])
    assert_same(function(values, weight=mask), wanted)
    assert_same(function(list(values), weight=list(mask)), wanted)


@pytest.mark.parametrize("weight_type", [bool, np.int64, np.float32])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, 1:]], ids=["whole", "view"])
@pytest.mark.parametrize("shape", [(512, 4096), (2, 1_000_000)], ids=["short rows", "long rows"])
def test_the_scratch_memory_is_a_few_blocks(weight_type, part, shape):
    random = np.random.default_rng(0)
    values = random.normal(1e4, 1, shape).astype(np.float32)[part]
    mask = (random.random(shape) < 0.7).astype(weight_type)[part]
    rlm.nanmoments([1], weight=[1])  # Keeps imports out of the count.
    tracemalloc.start()
    try:
        got = rlm.nanmoments(values, weight=mask)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * 8 * BLOCK
    tokens = values[mask != 0].astype(np.float64)
    assert_same(tuple(got), (len(tokens), tokens.mean(), tokens.std(ddof=1)), 1e-12)


@pytest.mark.parametrize("size", [3, 7, 10, 1000])
def test_float32_weights_that_add_up_to_one_give_no_sample_deviation(size):
    values = np.arange(size)
    weight = np.full(size, 1 / size, np.float32)
    assert weight.sum(dtype=np.float64) > 1
    assert np.isnan(rlm.nanmoments(values, weight=weight).std)
    with pytest.raises(ValueError, match="no deviation to divide by"):
        rlm.standardize(values, ddof=1, weight=weight)
    assert rlm.nanmoments(values, weight=weight * 1.001).std > 0


def test_groups():
    assert rlm.standardize([1, 10, 3, 30], groups=[7, 3, 7, 3]).tolist() == [-1, -1, 1, 1]


@given(padded_batches(np.float64, [0, 1e9]), st.integers(0, 1), st.booleans(), st.data())
def test_any_split_of_groups_equals_numpy_on_each_group(batch, ddof, is_weighted, data):
    values, weight = batch
    if not is_weighted:
        values = np.where(weight == 0, NAN, values)
        weight = np.ones_like(weight)
    ids = [data.draw(st.sampled_from([1, "1", 2**70])) for _ in values]
    rows = data.draw(shards(np.arange(len(values))))

    def rank(comm):
        own = rows[comm.rank]
        comm = Counting(comm)
        options = {"ddof": ddof, "weight": weight[own] if is_weighted else None}
        scaled = rlm.standardize(values[own], comm, groups=[ids[row] for row in own], **options)
        assert comm.calls == 1
        return scaled

    wanted = np.empty(values.shape)
    for group in set(ids):
        members = [each == group for each in ids]
        wanted[members] = by_numpy(values[members], weight[members], ddof)[2]
    assert_same(np.concatenate(run_ranks(rank, len(rows))), wanted, floor=1e-5)


@given(
    st.lists(st.tuples(any_values, st.floats(0.1, 5), st.integers(0, 2)), min_size=1, max_size=6),
    st.booleans(),
)
def test_groups_equal_one_call_for_each_group(rows, center):
    values, weight, ids = map(np.array, zip(*rows))
    weight = weight[:, np.newaxis]
    scaled = rlm.standardize(values, center=center, weight=weight, groups=ids)
    for group in set(ids):
        members = ids == group
        wanted = rlm.standardize(values[members], center=center, weight=weight[members])
        assert_same(scaled[members], wanted, floor=1e-6)


@pytest.mark.parametrize("value", [0.1, 1e9 + 0.1, 1.7e308])
def test_a_group_of_equal_values_or_of_one_gives_exactly_zero(value):
    def rank(comm):
        values = [value] * (3 + 4 * comm.rank) + [NAN if comm.rank else value, value / 3]
        ids = ["equal"] * (3 + 4 * comm.rank) + ["half NaN", comm.rank]
        return np.nan_to_num(rlm.standardize(values, comm, ddof=1, groups=ids), nan=9).tolist()

    assert run_ranks(rank, 2) == [[0] * 5, [0] * 7 + [9, 0]]


def test_a_group_that_is_masked_on_one_rank_or_on_all_spoils_nothing():
    values = [[INF, 5, 1], [1, 3, NAN, 3]]
    ids = [["a", "b", "c"], ["a", "a", "b", "c"]]
    masks = [[0, 0, 1], [1, 1, 1, 1]]

    def rank(comm):
        own = comm.rank
        return rlm.standardize(values[own], comm, weight=masks[own], groups=ids[own])

    assert_same(run_ranks(rank, 2), [np.array([0.0, 0, -1]), np.array([-1, 1, NAN, 1])])


def test_large_groups_far_from_zero_keep_their_digits():
    values = 1e9 + np.random.default_rng(0).normal(size=(2, 100_000))
    wanted = np.stack([rlm.standardize(row) for row in values])
    assert_same(rlm.standardize(values, groups=[0, 1]), wanted, 1e-13)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_ids_of_any_framework_meet_those_in_a_list(framework):
    convert = converter(framework)
    ids = [convert([7, 3]), [np.int8(7), 3], convert([])]
    values = [[1, 10], [3, 30], []]
    scaled = run_ranks(
        lambda comm: rlm.standardize(values[comm.rank], comm, groups=ids[comm.rank]), 3
    )
    assert [each.tolist() for each in scaled] == [[-1, -1], [1, 1], []]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ([0], ValueError),
        (None, ValueError),
        ("ab", TypeError),
        (np.array(5), TypeError),
        ([0, None], TypeError),
        ([0.5, NAN], TypeError),
        ([True, 1], TypeError),
        (np.zeros((2, 1), int), TypeError),
    ],
)
def test_bad_groups_on_one_rank_raise_on_all(bad, error):
    raised = shared_error(lambda c: rlm.standardize([1, 2], c, groups=[[0, 0], bad][c.rank]), 2)
    assert type(raised) is error
    assert "groups" in str(raised)
    assert "rank 1" in str(raised)


def test_a_list_of_tensors_is_no_list_of_ids():
    with pytest.raises(TypeError, match="Tensor"):
        rlm.standardize([1, 2], groups=list(need("torch").tensor([0, 0])))


def test_a_single_number_has_no_rows_to_group():
    with pytest.raises(ValueError, match="groups"):
        rlm.standardize(1, groups=[0])


def test_a_group_without_a_deviation_raises_also_on_ranks_that_lack_it():
    def rank(comm):
        group = ["heavy", "light"][comm.rank]
        rlm.standardize([1, 2], comm, ddof=1, weight=[4, 1][comm.rank], groups=[group] * 2)

    assert "'light'" in str(shared_error(rank, 2))
