"""RLlib's rules for the values under one path."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import (
    NUMBER_TYPES,
    WHOLE_TYPES,
    Values,
    as_array,
    as_rows,
    join,
    snapshot,
)
from rlmetrics._base.checks import describe, in_context
from rlmetrics.moments import Moments
from rlmetrics.trees import AnyPath, name_of

_TD_ERROR = "td_error"
TD_ERROR_PATH = (_TD_ERROR,)  # RLlib concatenates it only at the top.

_EXTREMES = {"min_": min, "max_": max}  # By how a key starts.


def all_tower_reduce(path: Sequence[Any], *tower_data: Values | str | None) -> Any:
    """Reduce one leaf over the towers by RLlib's rules, for `tree.map_structure_with_path`.

    A top-level `td_error` is concatenated, a key that starts with `min_` or `max_` takes the
    extreme, and any other the mean. So `q_max` and a nested `td_error` are averaged, unlike in
    `reduce_towers`. Extremes and means skip NaN, and nothing reports that.

    Args:
        path: The keys from the top of the result down to this leaf.
        *tower_data: Each tower's leaf: a number, an array of any shape, a string, or None, which
            is skipped. The arrays of `td_error` may differ only in their first axis.

    Returns:
        A Python number, or an array for `td_error`. Strings give the last one, and no leaves None.

    >>> all_tower_reduce(("learner_stats", "max_q"), 2.0, float("nan"), 7.0)
    7.0
    """
    if not isinstance(path, tuple | list):
        raise TypeError(f"path must be a tuple of keys, got {describe(path)}.")
    leaves = [leaf for leaf in tower_data if leaf is not None]
    return reduce_leaf(tuple(path), leaves) if leaves else None


@functools.lru_cache(maxsize=1024)
def _extreme_for(key: object) -> Callable[..., float] | None:
    """RLlib's rule for the last key of a path: `min`, `max`, or None for the mean."""
    return _EXTREMES.get(key[:4]) if isinstance(key, str) else None


def reduce_numbers(key: object, leaves: Sequence[Any]) -> float | None:
    """What `reduce_leaf` gives for finite plain numbers, many times as fast. None for the rest."""
    if not NUMBER_TYPES.issuperset(map(type, leaves)) or key == _TD_ERROR:
        return None
    extreme = _extreme_for(key)
    if extreme and WHOLE_TYPES.issuperset(map(type, leaves)):
        return extreme(map(int, leaves))
    try:
        total = math.fsum(leaves)
    except (OverflowError, ValueError):  # Beyond float64, or infinities of both signs.
        return None
    if not math.isfinite(total):
        return None
    return extreme(map(float, leaves)) if extreme else total / len(leaves)


def reduce_leaf(path: AnyPath, leaves: Sequence[object], keep_shapes: bool = False) -> Any:
    """Reduce one or more leaves. With `keep_shapes`, the mean of arrays of one shape has it too."""
    name = repr(name_of(path))
    if all(isinstance(leaf, str) for leaf in leaves):
        return snapshot(name, leaves[-1])
    arrays = [as_array(name, leaf) for leaf in leaves]
    if path == TD_ERROR_PATH:
        try:
            return join([as_rows(array) for array in arrays])
        except ValueError as error:
            raise in_context(name, error) from None
    extreme = _extreme_for(path[-1]) if path else None
    if keep_shapes and not extreme and len({array.shape for array in arrays}) == 1:
        return Moments.of(join([array[np.newaxis] for array in arrays]), axis=0).mean
    moments = Moments.of(join([array.reshape(-1) for array in arrays]))
    if extreme is None:
        return moments.mean
    return moments.min if extreme is min else moments.max
