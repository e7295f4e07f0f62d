"""RLlib's rules for the values under one path."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import as_array, as_rows, join, snapshot
from rlmetrics._base.checks import describe, in_context
from rlmetrics._base.weights import present_blocks
from rlmetrics.reducers.base import Reducer, merge_all
from rlmetrics.reducers.basic import Max, Mean, Min
from rlmetrics.trees import name_of

TD_ERROR = ("td_error",)

_EXTREMES: dict[str, Min | Max] = {"min_": Min(), "max_": Max()}
_MEAN, _MEAN_OF_ROWS = Mean(), Mean(axis=0)


def extreme_for(key: Any) -> Min | Max | None:
    return _EXTREMES.get(key[:4]) if isinstance(key, str) else None


def reduce_leaf(path: tuple[Any, ...], leaves: Sequence[Any], *, keep_shape: bool) -> Any:
    """Reduce `leaves`. With `keep_shape`, the mean of arrays of one shape has that shape."""
    name = name_of(path)
    leaves = [leaf for leaf in leaves if leaf is not None]
    texts = [isinstance(leaf, str) for leaf in leaves]
    if all(texts):
        return snapshot(name, leaves[-1]) if leaves else None
    if any(texts):
        raise ValueError(f"{name!r} has both strings and numbers. Give one of them another key.")
    arrays = [as_array(repr(name), leaf) for leaf in leaves]
    if path == TD_ERROR:
        try:
            return join([as_rows(array) for array in arrays])
        except ValueError as error:
            raise in_context(repr(name), error) from None
    reducer: Reducer = extreme_for(path[-1] if path else None) or _MEAN
    shapes = {array.shape for array in arrays}
    if keep_shape and reducer is _MEAN and len(shapes) == 1 and shapes != {()}:
        rows = join([array[np.newaxis] for array in arrays])
        return _MEAN_OF_ROWS.result(_MEAN_OF_ROWS.partial(rows, None))
    blocks = present_blocks(join([array.reshape(-1) for array in arrays]))
    partials = [reducer.partial(values, None) for values, _, _ in blocks if len(values)]
    return reducer.result(merge_all(reducer, partials or [reducer.empty()]))


def all_tower_reduce(path: Sequence[Any], *tower_data: Any) -> Any:
    """Reduce one leaf over towers by RLlib's rules, for `tree.map_structure_with_path`.

    >>> all_tower_reduce(("learner_stats", "max_q"), 2.0, float("nan"), 7.0)
    7.0
    """
    if not isinstance(path, tuple | list):
        raise TypeError(f"path must be a tuple of keys, got {describe(path)}.")
    return reduce_leaf(tuple(path), tower_data, keep_shape=False)
