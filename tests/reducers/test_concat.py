import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm


@given(st.lists(st.integers(0, 40), min_size=1), st.sampled_from([np.float32, np.int8, bool]))
def test_it_keeps_order_and_dtype(lengths, dtype):
    arrays = [np.full((n, 2), index % 2, dtype) for index, n in enumerate(lengths)]
    metrics = rlm.Metrics({"x": rlm.Concat()})
    for leaf in ([], *arrays, []):
        metrics.add({"x": leaf})
    result = metrics.reduce()["x"]
    np.testing.assert_array_equal(result, np.concatenate(arrays), strict=True)
