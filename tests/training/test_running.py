"""The Normalizer's fast path agrees with the plain path, and with exact arithmetic."""

import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.support import INF, NAN, pickled, through_json


def batches(random, shape, dtype, flawed):
    centre = random.choice([0, 50], shape)
    for size in (400, *random.choice([0, 1, 3, 8, 192, 381], 8)):
        batch = (centre + random.normal(5, 2, (size, *shape))).astype(dtype)
        if flawed and batch.size and batch.dtype.kind == "f" and random.random() < 0.4:
            batch.flat[random.integers(batch.size)] = random.choice([NAN, INF, -INF])
        yield np.asfortranarray(batch) if random.random() < 0.2 else batch


@given(
    shape=st.sampled_from([(), (1,), (17,), (2, 3), (300,), (0,)]),
    dtype=st.sampled_from(["f2", "f4", "f8", "i2", "?"]),
    flawed=st.booleans(),
    center=st.booleans(),
    clip=st.sampled_from([None, 1.5]),
    seed=st.integers(0, 2**32),
)
def test_agrees_with_merging_moments(shape, dtype, flawed, center, clip, seed):
    random, wanted = np.random.default_rng(seed), rlm.Moments()
    normalizer = rlm.Normalizer(shape, center=center, clip=clip)
    for batch in batches(random, shape, dtype, flawed):
        before = batch.copy()
        normalizer.update(batch)
        if random.random() < 0.2:
            normalizer.sync()
        wanted = wanted.merge(rlm.Moments.of(np.where(np.isinf(batch), NAN, batch), axis=0))
        got, (shift, scale, bound) = normalizer.moments, normalizer.scaling
        for field in ("count", "nans", "min", "max"):
            np.testing.assert_array_equal(getattr(got, field), getattr(wanted, field))
        np.testing.assert_allclose([got.mean, got.std()], [wanted.mean, wanted.std()], rtol=1e-13)
        np.testing.assert_allclose(shift, wanted.mean * center, rtol=1e-13)
        np.testing.assert_allclose(scale, np.maximum(wanted.std(), 1e-8), rtol=1e-13)
        scaled = normalizer(batch)
        with np.errstate(over="ignore"):
            formula = np.clip((batch.astype(float) - shift) / scale, -bound, bound)
            np.testing.assert_array_equal(scaled, formula.astype(scaled.dtype), strict=True)
        np.testing.assert_array_equal(batch, before)


NOISE = np.random.default_rng(0).normal(size=6000)
HARD = {
    "a large mean": 1e12 + NOISE / 100,
    "a drifting mean": 1e9 + np.arange(6000) * 1e-3 + NOISE / 1000,
    "a jump": np.where(np.arange(6000) < 600, 0, 1e9) + NOISE,
    "an outlier first": np.concatenate([[1e15], 1e6 + NOISE[1:]]),
    "a constant": np.full(6000, 1e9 + 0.1),
    "tiny values": NOISE * 1e-150,
    "huge values": 1e160 + NOISE * 1e150,
}


@pytest.mark.parametrize("size", [3, 600])
@pytest.mark.parametrize("name", HARD)
def test_keeps_its_digits(name, size):
    values, normalizer = HARD[name], rlm.Normalizer(4, eps=0)
    for index, batch in enumerate(np.repeat(values, 4).reshape(-1, size, 4)):
        if index * size == 4800:
            normalizer.sync()
        normalizer.update(batch)
    shift, scale, _ = normalizer.scaling
    for part, moments in ((values, normalizer.moments), (values[4800:], normalizer.drain())):
        exact = statistics.mean(part.tolist()), exact_deviation(part)
        assert np.abs(moments.mean - exact[0]).max() <= 3e-16 * abs(exact[0]) + 1e-14 * exact[1]
        np.testing.assert_allclose(moments.std(), exact[1], rtol=1e-13)
        if part is values:
            np.testing.assert_allclose([shift[0], scale[0]], exact, rtol=1e-12)


def exact_deviation(values):
    return float(statistics.pvariance(map(Fraction, values.tolist()))) ** 0.5


def test_a_feature_that_starts_late_or_overflows():
    normalizer = rlm.Normalizer(2)
    for row in ([1, NAN], [2, NAN], [3, 1e12], [4, 1e12 + 2], [1e200, 1e12 + 4], [5, 1e12 + 6]):
        normalizer.update(row)
    moments = normalizer.moments
    assert (moments.count.tolist(), moments.min.tolist()) == ([6, 4], [1, 1e12])
    assert (moments.mean[0], moments.var()[0]) == (pytest.approx(1e200 / 6), INF)
    assert (moments.mean[1], moments.var()[1]) == (1e12 + 3, 5)


def test_reading_saving_and_resuming_change_no_bit():
    left_alone, watched = rlm.Normalizer(5), rlm.Normalizer(5)
    for step, batch in enumerate(np.random.default_rng(0).normal(9, size=(60, 8, 5))):
        for normalizer in (left_alone, watched):
            normalizer.update(batch)
            if step == 20:
                normalizer.sync()
        assert watched.moments.count[0] == 8 * step + 8
        state, watched = through_json(watched.state_dict()), rlm.Normalizer(5)
        watched.load_state_dict(state)
        watched = pickled(watched)
        assert watched(batch).tolist() == left_alone(batch).tolist()
    assert watched.state_dict() == left_alone.state_dict()
