"""Summarise an array of any size block by block, so that the scratch memory stays small.

The fast path centres each block on the mean so far. That saves the plain path's pass for a block's
own mean, and its copy without NaN.
"""

import math

import numpy as np

from rlmetrics._base import summary
from rlmetrics._base.arrays import BLOCK, Array
from rlmetrics._base.summary import Summary
from rlmetrics._base.weights import Block, Weight, weighted_blocks, without_nans

_FEWEST_ROWS = 64  # With fewer rows to a block, the merges would cost more than the scan.


def summarise(array: Array, weight: Weight = None) -> Summary:
    """Summarise the values of `array` that have a weight above 0, skipping NaN."""
    total = summary.EMPTY
    for block in weighted_blocks(array, weight):
        total = summary.merge(total, _summarise_block(block, total))
    return total


def summarise_columns(rows: Array) -> Summary:
    """Summarise each column of a 2-d array, skipping NaN."""
    height, width = rows.shape
    stride = max(_FEWEST_ROWS, BLOCK // max(width, 1))
    total = summary.of_columns(rows[:stride])
    for start in range(stride, height, stride):
        total = summary.merge_columns(total, summary.of_columns(rows[start : start + stride]))
    return total


def _summarise_block(block: Block, so_far: Summary) -> Summary:
    if so_far.size and block.weights is None and block.values.dtype.kind == "f":
        centred = _summarise_about(so_far.centre, block.values)
        if centred is not None:
            return centred
    present = without_nans(block)
    return summary.of_values(present.values, present.weights)


def _summarise_about(centre: float, values: Array) -> Summary | None:
    """The fast path. None if there are no values, or they lie too far from `centre`."""
    with np.errstate(all="ignore"):
        if values.dtype == np.float16:  # numpy compares these many times more slowly.
            values = values.astype(np.float64)
        (nan_indices,) = np.isnan(values).nonzero()
        count = len(values) - len(nan_indices)
        if not count:
            return None
        deviations = _deviations(values, centre)
        deviations[nan_indices] = 0.0
        offset = float(np.add.reduce(deviations)) / count
        squares = float(np.add.reduce(np.square(deviations, out=deviations)))
        low = float(np.fmin.reduce(values))
        high = float(np.fmax.reduce(values))
    correction = count * offset * offset
    # Taking a large part of the squares away again would cancel their digits.
    keeps_digits = 8 * correction <= squares
    if not (keeps_digits and squares < math.inf):
        return None
    return Summary(count, float(count), centre, offset, squares - correction, low, high)


def _deviations(values: Array, centre: float) -> Array:
    """`values - centre`, in a new float64 array."""
    if values.dtype == np.float64:
        return values - centre
    deviations = values.astype(np.float64)  # Two steps are quicker than one that does both.
    deviations -= centre
    return deviations
