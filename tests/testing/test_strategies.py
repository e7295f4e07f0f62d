"""The strategies lose no value, and reach the hard cases."""

from hypothesis import find, given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import metric_trees, shards


@given(st.lists(st.integers()), st.data())
def test_shards_join_to_the_values(values, data):
    assert rlm.flatten_lists(data.draw(shards(values))) == values


def test_the_strategies_reach_the_hard_cases():
    assert find(shards([1, 2]), lambda parts: len(parts) > 2 and [] in parts)
    assert find(metric_trees(), lambda tree: "/" in "".join(rlm.flatten_tree(tree)))
    assert find(metric_trees(), lambda tree: "nan" in repr(tree))
