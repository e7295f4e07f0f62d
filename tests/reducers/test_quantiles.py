import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import shards
from tests.support import INF, NAN, assert_same, through_json

QS = (0, 0.001, 0.25, 0.5, 0.9, 0.999, 1)
RULES = {"t": rlm.Quantiles(*QS)}

DATA = {
    "heavy-tailed": lambda random, n: random.pareto(0.5, n),
    "negative": lambda random, n: -random.lognormal(0, 4, n),
    "both signs": lambda random, n: random.standard_cauchy(n),
    "near 1": lambda random, n: random.normal(1, 1e-3, n),
    "far from 0": lambda random, n: random.normal(1e9, 1, n),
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


@given(
    st.sampled_from([1, 2, 5, 100, 2048]),
    st.sampled_from([1, 7]),
    st.sampled_from(list(DATA)),
    st.data(),
)
def test_few_distinct_values_equal_numpy_bit_for_bit(distinct, repeats, kind, data):
    values = np.tile(DATA[kind](np.random.default_rng(distinct), distinct), repeats)
    assert quantiles([[NAN], *data.draw(shards(values))]) == np.quantile(values, QS).tolist()


@given(st.sampled_from([2049, 3000, 20_000]), st.sampled_from(list(DATA)), st.data())
def test_many_values_are_within_one_percent_however_split(size, kind, data):
    values = DATA[kind](np.random.default_rng(size), size)
    cuts = data.draw(st.lists(st.integers(0, size), max_size=4))
    got = quantiles(np.split(np.sort(values) if data.draw(st.booleans()) else values, sorted(cuts)))
    np.testing.assert_allclose(got, np.quantile(values, QS), rtol=0.01)
    assert got == quantiles([values])
    assert (got[0], got[-1]) == (values.min(), values.max())


def test_scores_are_exact_however_many_there_are():
    assert quantiles([[0] * 500 + [1] * 1000])[3] == 1
    lengths = np.random.default_rng(0).integers(0, 2048, 200_000)
    assert quantiles([lengths]) == np.quantile(lengths, QS).tolist()


@pytest.mark.parametrize("score", [0, 0.5, 1])
def test_round_scores_stay_exact_among_many_other_values(score):
    others = np.random.default_rng(0).standard_cauchy(10_000)
    assert quantiles([others, np.full(20_000, score)])[3] == score


@pytest.mark.parametrize("middle", [1, -1, 1e9])
def test_a_narrow_range_is_cut_finely(middle):
    values = np.linspace(middle - 0.005, middle + 0.005, 20_001)
    np.testing.assert_allclose(quantiles([values]), np.quantile(values, QS), rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", ["heavy-tailed", "far from 0"])
def test_a_state_keeps_the_buckets(kind):
    first, second = DATA[kind](np.random.default_rng(0), 6000).reshape(2, -1)
    saved = rlm.Metrics(RULES)
    saved.add({"t": first})
    loaded = rlm.Metrics(RULES)
    loaded.load_state_dict(through_json(saved.state_dict()))
    loaded.add({"t": second})
    assert list(loaded.reduce()["t"].values()) == quantiles([first, second])


@pytest.mark.parametrize("repeats", [1, 1000])
def test_infinities_take_their_rank(repeats):
    got = quantiles([[-INF, 2, 2, 2, 2, INF] * repeats])
    assert (got[0], got[3], got[-2], got[-1]) == (-INF, 2, INF, INF)


def test_a_million_latencies_travel_in_under_20_kb():
    metrics = rlm.Metrics(RULES)
    metrics.add({"t": np.random.default_rng(0).lognormal(-5, 3, 1_000_000)})
    assert len(pickle.dumps(metrics.drain())) < 20_000
