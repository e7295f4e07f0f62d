"""The arithmetic of mergeable moments, for one set of values or for each column of a table.

`summarise` and `summarise_columns` go block by block, so that the scratch memory stays small.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import BLOCK, Array, as_float, as_floats, as_python
from rlmetrics._base.weights import Block, Weight, weighted_blocks, without_nans

# A Python number, or in a summary of columns a flat array with one entry for each column.
Field = Any

# Weights that were scaled in float32 to add up to 1, as by a softmax, may miss it by this much.
_ROUNDING_OF_WEIGHTS = 1e-6

_FEWEST_ROWS = 64  # With fewer rows to a block, the merges would cost more than the scan.


class Summary(NamedTuple):
    """The moments and extrema of some values.

    The mean is `centre + offset`, held in two floats so that merging data with a large mean and a
    small spread loses no digits. An infinity spoils both, and `mean` reads it from the extrema.
    """

    size: Field  # How many values there are.
    weight: Field
    centre: Field
    offset: Field
    squares: Field  # The weighted sum of squared deviations from the mean.
    low: Field
    high: Field


EMPTY = Summary(0, 0.0, 0.0, 0.0, 0.0, math.nan, math.nan)


def summarise(array: Array, weight: Weight = None) -> Summary:
    """Summarise the values of `array` that have a weight above 0, skipping NaN."""
    total = EMPTY
    for block in weighted_blocks(array, weight):
        total = merge(total, _summarise_block(block, total))
    return total


def summarise_columns(rows: Array) -> Summary:
    """Summarise each column of a 2-d array, skipping NaN."""
    height, width = rows.shape
    stride = max(_FEWEST_ROWS, BLOCK // max(width, 1))
    total = of_columns(rows[:stride])
    for start in range(stride, height, stride):
        total = merge_columns(total, of_columns(rows[start : start + stride]))
    return total


def _summarise_block(block: Block, so_far: Summary) -> Summary:
    if so_far.size and block.weights is None and block.values.dtype.kind == "f":
        centred = _summarise_about(so_far.centre, block.values)
        if centred is not None:
            return centred
    present = without_nans(block)
    return of_values(present.values, present.weights)


def _summarise_about(centre: float, values: Array) -> Summary | None:
    """Summarise about the mean so far. None if there are no values, or they lie too far from it.

    That saves `of_values`' pass for the block's own mean, and its copy without NaN.
    """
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


def of_values(values: Array, weights: Array | None = None) -> Summary:
    """Summarise a flat, widened array that has no NaN. Weights are positive."""
    if not len(values):
        return EMPTY
    low = as_python(values.min())
    high = as_python(values.max())
    values = as_floats(values)
    with np.errstate(all="ignore"):
        weight = float(len(values) if weights is None else weights.sum())
        rough_mean = float(_weighted(values, weights).sum()) / weight
        if not math.isfinite(rough_mean):  # The sum may have overflowed, as its shares cannot.
            rough_mean = float(_weighted(values / weight, weights).sum())
        # Held within the extrema, equal values get their exact mean and a deviation of exactly 0.
        centre = min(max(rough_mean, as_float(low)), as_float(high))
        deviations = values - centre
        weighted_deviations = _weighted(deviations, weights)
        offset = float(weighted_deviations.sum()) / weight
        squares = float(np.multiply(weighted_deviations, deviations, out=deviations).sum())
    if squares < math.inf:  # They were taken about the centre, and not about the mean.
        squares = max(squares - weight * offset * offset, 0.0)
    else:  # The offset may have overflowed too, and is nothing beside such a spread.
        offset = 0.0
    return Summary(len(values), weight, centre, offset, squares, low, high)


def _weighted(values: Array, weights: Array | None) -> Array:
    return values if weights is None else values * weights


def of_columns(rows: Array) -> Summary:
    """Summarise each column of a 2-d array, skipping NaN."""
    height, width = rows.shape
    if not height:
        return Summary._make(np.full(width, field) for field in EMPTY)
    if height > width:  # numpy is only fast along the contiguous axis, so make that the longer one.
        rows = np.asfortranarray(rows)
    rows = as_floats(rows)
    with np.errstate(all="ignore"):
        low = np.fmin.reduce(rows)
        high = np.fmax.reduce(rows)
        rough_mean = np.add.reduce(rows) / height
        count = np.full(width, height)
        is_nan = None
        if not np.isfinite(rough_mean).all():  # There is a NaN, or the sum may have overflowed.
            is_nan = np.isnan(rows)
            count -= is_nan.sum(axis=0)
            shares = rows / count
            shares[is_nan] = 0.0
            rough_mean = np.add.reduce(shares)
        centre = np.fmin(np.fmax(rough_mean, low), high)
        deviations = rows - centre
        if is_nan is not None:
            deviations[is_nan] = 0.0
        squares = np.einsum("ij,ij->j", deviations, deviations)
        offset = np.where(squares < math.inf, np.add.reduce(deviations) / np.maximum(count, 1), 0.0)
        squares = np.maximum(squares - count * offset * offset, 0.0)
    return Summary(count, count.astype(np.float64), centre, offset, squares, low, high)


def of_groups(parts: Summary, groups: Array, count: int) -> Summary:
    """Pool `parts` into a column for each of `count` groups. `groups` has the column of each part.

    A part is one value, or one rank's summary of a group.
    """

    def total(terms: Field) -> Array:
        return np.bincount(groups, np.broadcast_to(terms, groups.shape), count)

    low = np.full(count, math.nan)
    high = low.copy()
    with np.errstate(all="ignore"):
        np.fmin.at(low, groups, parts.low)
        np.fmax.at(high, groups, parts.high)
        weight = total(parts.weight)
        shares = parts.weight / weight[groups]
        centre = np.fmin(np.fmax(total(shares * parts.centre), low), high)
        gaps = (parts.centre - centre[groups]) + parts.offset
        offset = total(shares * gaps)
        gaps -= offset[groups]
        squares = total(parts.squares + parts.weight * gaps * gaps)
    return Summary(total(parts.size), weight, centre, offset, squares, low, high)


def merge(left: Summary, right: Summary) -> Summary:
    """Merge two summaries of values."""
    if not left.size:
        return right
    if not right.size:
        return left
    heavy, light = (left, right) if left.weight >= right.weight else (right, left)
    weight = left.weight + right.weight
    fraction = light.weight / weight
    centre, offset, squares = pool(heavy, light, fraction)
    if not math.isfinite(centre):
        centre = _mean_of_far_means(heavy, light, fraction)
        offset = 0.0
    low = extreme(min, left.low, right.low)
    high = extreme(max, left.high, right.high)
    return Summary(left.size + right.size, weight, centre, offset, squares, low, high)


def merge_columns(left: Summary, right: Summary) -> Summary:
    """Merge two summaries of equally many columns."""
    heavy = left
    light = right
    is_right_heavier = right.size > left.size
    if is_right_heavier.any():
        heavy = _where(is_right_heavier, right, left)
        light = _where(is_right_heavier, left, right)
    weight = left.weight + right.weight
    with np.errstate(all="ignore"):
        fraction = light.weight / np.maximum(weight, 1.0)
        centre, offset, squares = pool(heavy, light, fraction)
        is_near = np.isfinite(centre)
        if not is_near.all():
            centre = np.where(is_near, centre, _mean_of_far_means(heavy, light, fraction))
            offset = np.where(is_near, offset, 0.0)
    low = np.fmin(left.low, right.low)
    high = np.fmax(left.high, right.high)
    return Summary(left.size + right.size, weight, centre, offset, squares, low, high)


def _where(condition: Array, chosen: Summary, otherwise: Summary) -> Summary:
    return Summary._make(np.where(condition, *fields) for fields in zip(chosen, otherwise))


def pool(heavy: Summary, light: Summary, fraction: Field) -> tuple[Field, Field, Field]:
    """The centre, offset and squares of both, of whose weight `light` has `fraction`.

    This is Chan's update. It starts from the heavier side, where the correction is the smaller.
    """
    gap = (light.centre - heavy.centre) + (light.offset - heavy.offset)
    move = gap * fraction
    offset = heavy.offset + move
    centre = heavy.centre + offset
    rounded_away = offset - (centre - heavy.centre)  # What `centre` has lost is the new offset.
    squares = heavy.squares + light.squares + move * gap * heavy.weight
    return centre, rounded_away, squares


def _mean_of_far_means(heavy: Summary, light: Summary, fraction: Field) -> Field:
    """The centre of both, where the gap that `pool` takes between their means overflows."""
    return (heavy.centre + heavy.offset) * (1 - fraction) + (light.centre + light.offset) * fraction


def extreme(pick: Callable[[float, float], float], left: float, right: float) -> float:
    """`pick(left, right)`: an int if both are, else a float, whichever of the two wins."""
    winner = pick(left, right)
    return winner if type(left) is type(right) else as_float(winner)


def mean(summary: Summary) -> float:
    """The mean of a summary of values, or NaN if it is empty or its weights overflow."""
    if summary.weight == math.inf:
        return math.nan
    if _is_finite(summary):
        return float(summary.centre + summary.offset)
    # One infinity wins, and two of opposite signs give NaN, as they would in a sum.
    return as_float(summary.low) + as_float(summary.high)


def variance(summary: Summary, ddof: int) -> float:
    """The variance of a summary of values, with its weights as frequencies, or else NaN."""
    if _is_finite(summary) and outweighs(summary, ddof) and summary.weight < math.inf:
        return float(summary.squares / (summary.weight - ddof))
    return math.nan


def outweighs(summary: Summary, ddof: int) -> Field:
    """Whether the weights add up to more than `ddof`, and by more than their rounding."""
    return summary.weight > ddof * (1 + _ROUNDING_OF_WEIGHTS)


def _is_finite(summary: Summary) -> bool:
    return math.isfinite(as_float(summary.low)) and math.isfinite(as_float(summary.high))


def column_means(columns: Summary) -> Array:
    """The `mean` of each column, in a new array."""
    with np.errstate(all="ignore"):
        means: Array = columns.centre + columns.offset
        infinities = columns.low + columns.high
    return np.where(finite_columns(columns), means, infinities)


def column_variances(columns: Summary, ddof: int) -> Array:
    """The `variance` of each column, in a new array."""
    is_defined = finite_columns(columns) & (columns.weight > ddof)
    with np.errstate(all="ignore"):
        return np.where(is_defined, columns.squares / (columns.weight - ddof), np.nan)


def finite_columns(columns: Summary) -> Array:
    """Which columns have values, and no infinite one."""
    is_finite: Array = np.isfinite(columns.low) & np.isfinite(columns.high)
    return is_finite
