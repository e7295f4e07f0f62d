import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import INF, NAN, assert_same


def test_stats_take_weights_as_frequencies():
    metrics = rlm.Metrics({"x": rlm.Stats(ddof=1)})
    metrics.add({"x": [1, 4, 99]}, weight=[3, 2, 0])
    metrics.add({"x": 6}, weight=4)
    pooled = np.repeat([1, 4, 6], [3, 2, 4])
    wanted = {"mean": pooled.mean(), "std": pooled.std(ddof=1), "min": 1, "max": 6, "count": 3}
    assert_same(metrics.reduce()["x"], wanted)


@pytest.mark.parametrize("size", range(2, 30))
def test_weights_that_add_up_to_ddof_give_no_deviation(size):
    result = rlm.reduce_towers([{"x": range(size)}], weights=[1], rules={"x": rlm.Stats(ddof=1)})
    assert np.isnan(result["x"]["std"])


def test_mean_over_the_first_axis():
    metrics = rlm.Metrics({"x": rlm.Mean(axis=0), "w": rlm.Window(2, of=rlm.Mean(axis=0))})
    metrics.add(dict.fromkeys("xw", ((1, NAN, NAN), (3, 4, NAN))))
    metrics.add(dict.fromkeys("xw", ((6, 7, 1), (INF, INF, INF))), weight=[[2, 2, 0], [0, 0, 0]])
    metrics.add({"x": [], "w": []})
    for key in "xw":
        with pytest.raises(ValueError, match=rf"'{key}'.*shape \(2,\)"):
            metrics.add({key: [[1, 2]]})
    assert_same(metrics.reduce(), {"x": np.array([4, 6, NAN]), "w": np.array([5, 6, NAN])})
    assert metrics.skipped_nans == {"x": 3, "w": 3}


@pytest.mark.parametrize("merges", [False, True])
def test_a_masked_value_has_no_say_in_the_shape_of_rows(merges):
    metrics, worker = (rlm.Metrics({"x": rlm.Mean(axis=0)}) for _ in range(2))
    metrics.add({"x": 1.0}, weight=0)
    (worker if merges else metrics).add({"x": [[1.0, 2.0]]})
    metrics.merge(worker.drain())
    with pytest.raises(ValueError, match=r"'x'.*shape"):
        metrics.add({"x": 1.0})
    assert metrics.reduce()["x"].tolist() == [1, 2]
