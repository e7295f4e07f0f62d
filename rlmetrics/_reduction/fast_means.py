"""Accelerator: add up a column of means without looking for NaN, which would show in the total."""

import math

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, floats_of
from rlmetrics._base.weights import Block, weighted_blocks
from rlmetrics._reduction.batches import Folded
from rlmetrics._reduction.columns import Column
from rlmetrics.reducers.basic import Total


def fold_column(column: Column) -> Folded | None:
    """The column's partial, or None unless it is a finite mean of numbers alone or arrays alone."""
    leaf = column.leaf
    if not leaf.rule.is_mean:
        return None
    types = set(map(type, column.values))
    try:
        if types <= NUMBER_TYPES:
            total = _total_of_numbers(column)
        elif types == {np.ndarray}:
            total = _total_of_arrays(column)
        else:
            return None
    except (OverflowError, ValueError):  # `fsum` refuses a total that is too large, or inf - inf.
        return None
    if not math.isfinite(total.weighted_sum):
        return None
    return Folded(dict.fromkeys(leaf.keys, total))


def _total_of_numbers(column: Column) -> Total:
    if not column.has_weights():
        return Total(math.fsum(column.values), float(len(column.values)))
    weights = floats_of([1.0 if weight is None else weight for weight in column.weights])
    with np.errstate(all="ignore"):
        return Total(float((floats_of(column.values) * weights).sum()), float(weights.sum()))


def _total_of_arrays(column: Column) -> Total:
    weighted_sum = 0.0
    total_weight = 0.0
    with np.errstate(all="ignore"):
        for array, weight in zip(column.values, column.weights):
            blocks = [Block(array, None)] if weight is None else weighted_blocks(array, weight)
            for values, weights, _ in blocks:
                if weights is None:
                    weighted_sum += float(np.add.reduce(values, axis=None, dtype=np.float64))
                    total_weight += values.size
                else:
                    weighted_sum += float(np.add.reduce(values * weights))
                    total_weight += float(np.add.reduce(weights))
    return Total(weighted_sum, total_weight)
