"""Hypothesis strategies for metrics and for the ways to split them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import import_optional

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

S = TypeVar("S", bound=Sequence[Any] | Array)

_NUMBER_KEYS = ("loss", "reward", "success", "min_q", "max_q", "len_max", 0)
_TEXT_KEYS = ("phase",)
_BRANCH_KEYS = ("policy", "value", 1)
_BRANCH_LEVELS = 2


def metric_trees() -> SearchStrategy[dict[Any, Any]]:
    """Make a strategy for nested dicts of numbers, NaN, bools, None, strings, lists and arrays.

    It needs the `testing` extra.

    Returns:
        A strategy for dicts of up to three levels. A key always holds one kind of value, so any
        number of them can go into one `Metrics`.

    >>> from hypothesis import given
    >>> from rlmetrics import Metrics
    >>> @given(metric_trees())
    ... def test_any_tree_can_be_added(tree):
    ...     Metrics().add(tree)
    >>> test_any_tree_can_be_added()
    """
    st = import_optional("hypothesis.strategies", extra="testing")
    floats = st.floats(-1e6, 1e6, allow_subnormal=False) | st.just(float("nan"))
    lists = st.lists(floats, max_size=6)
    arrays = st.builds(np.array, lists, st.sampled_from([np.float32, np.float64]))
    numbers = floats | st.integers(-(10**6), 10**6) | st.booleans() | st.none() | lists | arrays
    leaves = [
        st.tuples(st.sampled_from(_NUMBER_KEYS), numbers),
        st.tuples(st.sampled_from(_TEXT_KEYS), st.text(max_size=5)),
    ]
    trees: SearchStrategy[dict[Any, Any]] = st.lists(st.one_of(leaves), max_size=4).map(dict)
    for _ in range(_BRANCH_LEVELS):
        branches = st.tuples(st.sampled_from(_BRANCH_KEYS), trees)
        trees = st.lists(st.one_of(*leaves, branches), max_size=5).map(dict)
    return trees


def shards(values: S) -> SearchStrategy[list[S]]:
    """Make a strategy for the ways to cut `values` into consecutive parts, one for each rank.

    It needs the `testing` extra.

    Args:
        values: A list, or an array of shape (n, ...), which is cut by its rows.

    Returns:
        A strategy for lists of 1 to 5 slices of `values`, some of them empty.

    >>> from hypothesis import given
    >>> @given(shards([1, 2, 3]))
    ... def test_nothing_is_lost(parts):
    ...     assert sum(parts, []) == [1, 2, 3]
    >>> test_nothing_is_lost()
    """
    st = import_optional("hypothesis.strategies", extra="testing")

    def cut_at(cuts: list[int]) -> list[Any]:
        bounds = [0, *sorted(cuts), len(values)]
        return [values[start:stop] for start, stop in itertools.pairwise(bounds)]

    cuts: SearchStrategy[list[int]] = st.lists(st.integers(0, len(values)), max_size=4)
    return cuts.map(cut_at)
