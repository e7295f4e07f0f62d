"""The drop-in beside the installed RLlib's class."""

import copy
import math
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.support import NAN, assert_same, need

pytestmark = pytest.mark.slow

floats = st.floats(-100, 100, width=32)
numbers = floats | floats.map(np.float32) | st.integers(-9, 9) | st.just(NAN)
vectors = st.lists(floats | st.just(NAN), min_size=2, max_size=2).map(np.array)
names = st.sampled_from(["loss", "kl", "min_q", "max_q", "q_max", "min", "td_error", "model"])


def rllib():
    return need("ray.rllib.utils.metrics.learner_info")


def layouts(leaves):
    """Strategies for strategies, so that all towers and steps share one structure."""
    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: (
            st.dictionaries(names, inner, max_size=4).map(st.fixed_dictionaries)
            | st.lists(inner, max_size=2).map(lambda items: st.tuples(*items))
            | st.lists(inner, max_size=2).map(lambda items: st.tuples(*items).map(list))
        ),
        max_leaves=6,
    )


def arrays_of(shape, dtype):
    elements = st.lists(floats | st.just(NAN), min_size=math.prod(shape), max_size=math.prod(shape))
    return elements.map(lambda values: np.array(values, dtype).reshape(shape))


@given(st.data(), st.integers(0, 3), st.integers(1, 3))
def test_equals_rllib_on_well_formed_results(data, devices, steps):
    leaves = [numbers, numbers, st.none(), *([vectors] if devices else [])]
    assert_equals_rllib(data, devices, steps, leaves)


@given(st.data(), st.integers(0, 3), st.integers(1, 3))
def test_without_keep_shapes_it_equals_rllib_on_array_stats_too(data, devices, steps):
    arrays = [arrays_of((1,), np.float32), arrays_of((2, 3), np.float64), vectors]
    assert_equals_rllib(data, devices, steps, [*arrays, numbers], keep_shapes=False)


def assert_equals_rllib(data, devices, steps, leaves, **options):
    stats = st.fixed_dictionaries(data.draw(st.dictionaries(names, layouts(leaves))))
    td_error = st.lists(floats, min_size=1, max_size=3).map(np.array)
    step = tower = st.fixed_dictionaries(
        {"learner_stats": stats, "td_error": td_error, "n": numbers}
    )
    if devices:
        extras = {"learner_stats": st.fixed_dictionaries({"kl": numbers}), "n": numbers}
        step = st.fixed_dictionaries({**{f"tower_{i}": tower for i in range(devices)}, **extras})
    ours = rlm.LearnerInfoBuilder(devices or 1, **options)
    theirs = rllib().LearnerInfoBuilder(devices or 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="ray")
        for _ in range(steps):
            results = {"p": data.draw(step), "q": data.draw(step), "batch_count": 5}
            ours.add_learn_on_batch_results_multi_agent(results)
            theirs.add_learn_on_batch_results_multi_agent(copy.deepcopy(results))
        # RLlib averages float32 in float32.
        assert_same(ours.finalize(), theirs.finalize(), tolerance=1e-4)


def test_constants():
    for name in ("LEARNER_INFO", "LEARNER_STATS_KEY", "DEFAULT_POLICY_ID"):
        assert getattr(rlm, name) == getattr(rllib(), name)
