"""The builder's accelerator: reduce many keys of plain numbers at once, as columns of a matrix."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, WHOLE_TYPES, Array, floats_of
from rlmetrics.towers.leaf import MAX, MIN, TD_ERROR, reducer_for
from rlmetrics.trees import AnyPath

_FLOAT_TYPES = NUMBER_TYPES - WHOLE_TYPES


class _Extremes(NamedTuple):
    """Masks of the columns that take the minimum, and the maximum. The others take the mean."""

    is_min: Array
    is_max: Array


def reduce_numbers(
    branches: Sequence[dict[Hashable, object]], path: AnyPath
) -> dict[Hashable, float]:
    """Return what `reduce_leaf` would for keys that have a plain number in every branch at `path`.

    The caller reduces the keys that it leaves out: all of them, unless the branches have the same
    keys in the same order.
    """
    keys = tuple(branches[0])
    if NUMBER_TYPES.isdisjoint(map(type, branches[0].values())):
        return {}
    cells: list[object] = []  # One row for each branch, end to end.
    for branch in branches:
        if tuple(branch) != keys:
            return {}
        cells += branch.values()

    width = len(keys)
    extremes = _extremes_of(keys)
    left_out = _columns_to_leave_out(cells, extremes)
    for column in left_out:  # Zeros keep the matrix rectangular, and their results are dropped.
        cells[column::width] = [0.0] * len(branches)
    matrix = floats_of(cells).reshape(-1, width)

    results = dict(zip(keys, _reduce_columns(matrix, extremes).tolist()))
    for column in left_out:
        del results[keys[column]]
    if not path:
        results.pop(TD_ERROR, None)
    return results


@functools.lru_cache(maxsize=64)
def _extremes_of(keys: tuple[Hashable, ...]) -> _Extremes:
    reducers = [reducer_for(key) for key in keys]
    return _Extremes(
        is_min=np.array([reducer is MIN for reducer in reducers]),
        is_max=np.array([reducer is MAX for reducer in reducers]),
    )


def _columns_to_leave_out(cells: list[object], extremes: _Extremes) -> list[int]:
    """Those with anything but plain numbers, and extremes of integers, which must stay exact."""
    if _FLOAT_TYPES.issuperset(map(type, cells)):
        return []
    is_extreme = (extremes.is_min | extremes.is_max).tolist()
    width = len(is_extreme)
    left_out = []
    for column in range(width):
        allowed = _FLOAT_TYPES if is_extreme[column] else NUMBER_TYPES
        if not allowed.issuperset(map(type, cells[column::width])):
            left_out.append(column)
    return left_out


def _reduce_columns(matrix: Array, extremes: _Extremes) -> Array:
    is_present = ~np.isnan(matrix)
    with np.errstate(all="ignore"):
        sums = np.add.reduce(np.where(is_present, matrix, 0.0))
        results: Array = sums / np.add.reduce(is_present)
    np.copyto(results, np.fmin.reduce(matrix), where=extremes.is_min)
    np.copyto(results, np.fmax.reduce(matrix), where=extremes.is_max)
    return results
