import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import shards
from tests.support import INF, NAN, assert_same

QS = (0, 0.001, 0.25, 0.5, 0.9, 0.999, 1)
RULES = {"t": rlm.Quantiles(*QS)}

DATA = {
    "heavy-tailed": lambda random, n: random.pareto(0.5, n),
    "negative": lambda random, n: -random.lognormal(0, 4, n),
    "both signs": lambda random, n: random.standard_cauchy(n),
    "constant": lambda random, n: np.full(n, -0.3),
    "zero-heavy": lambda random, n: random.exponential(size=n) * (random.random(n) < 0.3),
    "all of float64": lambda random, n: 10 ** random.uniform(-307, 308.2, n),
}


def quantiles(parts):
    driver = rlm.Metrics(RULES)
    for part in parts:
        worker = rlm.Metrics(RULES)
        worker.add({"t": part})
        driver.merge(worker.drain())
    return list(driver.reduce()["t"].values())


def test_unsorted_values_and_key_names():
    result = rlm.reduce_towers([{"t": [30, 10, 20]}], rules={"t": rlm.Quantiles(0.5, 0.99, 0.999)})
    assert_same(result["t"], {"p50": 20.0, "p99": 29.8, "p99.9": 29.98})


@given(st.sampled_from([1, 2, 5, 100, 1024]), st.sampled_from(list(DATA)), st.data())
def test_few_values_equal_numpy_bit_for_bit(size, kind, data):
    values = DATA[kind](np.random.default_rng(size), size)
    assert quantiles([[NAN], *data.draw(shards(values))]) == np.quantile(values, QS).tolist()


@pytest.mark.parametrize("size", [1025, 100_000])
@pytest.mark.parametrize("kind", DATA)
def test_many_values_are_within_one_percent_however_split(kind, size):
    values = DATA[kind](np.random.default_rng(0), size)
    got = quantiles(np.split(values, [3, 3, 900, 1010]))
    np.testing.assert_allclose(got, np.quantile(values, QS), rtol=0.01)
    assert got == quantiles([values])
    assert (got[0], got[-1]) == (values.min(), values.max())


@pytest.mark.parametrize("repeats", [1, 1000])
def test_infinities_take_their_rank(repeats):
    got = quantiles([[-INF, 2, 2, 2, 2, INF] * repeats])
    assert (got[0], got[3], got[-2], got[-1]) == (-INF, 2, INF, INF)


def test_a_million_latencies_travel_in_under_20_kb():
    metrics = rlm.Metrics(RULES)
    metrics.add({"t": np.random.default_rng(0).lognormal(-5, 3, 1_000_000)})
    assert len(pickle.dumps(metrics.drain())) < 20_000
