"""The arithmetic of mergeable moments.

A summary *of values* holds Python numbers. One *of columns* holds arrays, with an entry for each
feature or group. A function takes either kind unless it says otherwise. Large inputs are read block
by block, so that the scratch memory stays small.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import BLOCK, Array, as_float, as_floats
from rlmetrics._base.weights import Block, Weight, weighted_blocks, without_nans

Field = Any  # A Python number, or in a summary of columns a flat array.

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


def _summarise_block(block: Block, so_far: Summary) -> Summary:
    """Try the mean so far as the centre, which saves a pass and a copy without NaN."""
    if so_far.size and block.weights is None:
        tried = of_values(block.values, centre=so_far.centre)
        # Over about a third of a deviation from the block's mean, a centre costs digits.
        if 7 * tried.weight * tried.offset * tried.offset <= tried.squares < math.inf:
            return tried
    present = without_nans(block)
    return of_values(present.values, present.weights)


def of_values(values: Array, weights: Array | None = None, centre: float | None = None) -> Summary:
    """Summarise a flat array in Python numbers. The arguments are those of `_of_rows`."""
    if not len(values):
        return EMPTY
    fields = _of_rows(as_floats(values), weights, centre)
    summary = Summary._make([field.item() for field in fields])
    if values.dtype.kind == "f":
        return summary
    # Integers keep their exact extrema.
    return summary._replace(low=int(values.min()), high=int(values.max()))


def summarise_columns(rows: Array) -> Summary:
    """Summarise each column of a 2-d array, skipping NaN."""
    height, width = rows.shape
    stride = max(_FEWEST_ROWS, BLOCK // max(width, 1))
    blocks = [rows[start : start + stride] for start in range(0, max(height, 1), stride)]
    return functools.reduce(merge_columns, map(_of_columns, blocks))


def _of_columns(rows: Array) -> Summary:
    height, width = rows.shape
    if height > width:  # numpy is only fast along the contiguous axis, so make that the longer one.
        rows = np.asfortranarray(rows)
    return _of_rows(as_floats(rows))


def _of_rows(rows: Array, weights: Array | None = None, centre: Field = None) -> Summary:
    """Summarise float64 along the first axis, skipping NaN.

    Args:
        rows: A flat array, or a table with a column for each feature.
        weights: Positive weights for a flat array that has no NaN.
        centre: What the deviations are taken from. By default it is the mean.
    """
    low = np.fmin.reduce(rows, initial=math.nan)
    high = np.fmax.reduce(rows, initial=math.nan)
    is_nan = np.isnan(rows)
    size = np.full(rows.shape[1:], len(rows))
    if nans := np.count_nonzero(is_nan):
        size -= nans if rows.ndim == 1 else is_nan.sum(axis=0)  # The first is far quicker.
    with np.errstate(all="ignore"):
        weight = size.astype(float) if weights is None else weights.sum()
        if centre is None:
            centre = _weighted(rows, weights).sum(axis=0) / weight
            if not np.isfinite(centre).all():  # There is a NaN, or the sum may have overflowed.
                centre = np.nansum(_weighted(rows / weight, weights), axis=0)
        # Held within the extrema, equal values get their exact mean and a deviation of exactly 0.
        centre = np.fmin(np.fmax(centre, low), high)
        deviations = rows - centre
        deviations[is_nan] = 0.0
        weighted_deviations = _weighted(deviations, weights)
        offset = weighted_deviations.sum(axis=0) / weight
        squares = np.multiply(weighted_deviations, deviations, out=deviations).sum(axis=0)
        # Beside a spread that overflows, the offset is nothing, and it may have overflowed too.
        offset = np.where((size > 0) & (squares < math.inf), offset, 0.0)
        squares = np.maximum(squares - weight * offset * offset, 0.0)  # Now about the mean.
    return Summary(size, weight, centre, offset, squares, low, high)


def _weighted(values: Array, weights: Array | None) -> Array:
    return values if weights is None else values * weights


def of_groups(parts: Summary, groups: Array, count: int) -> Summary:
    """Pool `parts` into a column for each of `count` groups. `groups` has the column of each part.

    A part is one value, or one rank's summary of a group.
    """
    total = functools.partial(np.bincount, groups, minlength=count)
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
        centre = _between(heavy, light, fraction)
        offset = 0.0
    low = extreme(min, left.low, right.low)
    high = extreme(max, left.high, right.high)
    return Summary(left.size + right.size, weight, centre, offset, squares, low, high)


def merge_columns(left: Summary, right: Summary) -> Summary:
    """Merge two summaries of equally many columns, seven times as fast as `of_groups` would."""
    heavy = left
    light = right
    is_right_heavier = right.size > left.size
    if is_right_heavier.any():
        heavy = Summary._make(np.where(is_right_heavier, right, left))
        light = Summary._make(np.where(is_right_heavier, left, right))
    weight = left.weight + right.weight
    with np.errstate(all="ignore"):
        fraction = light.weight / np.maximum(weight, 1.0)
        centre, offset, squares = pool(heavy, light, fraction)
        is_far = ~np.isfinite(centre)
        if is_far.any():
            centre[is_far] = _between(heavy, light, fraction)[is_far]
            offset[is_far] = 0.0
    low = np.fmin(left.low, right.low)
    high = np.fmax(left.high, right.high)
    return Summary(left.size + right.size, weight, centre, offset, squares, low, high)


def _between(heavy: Summary, light: Summary, fraction: Field) -> Field:
    """The centre of both, where the gap that `pool` takes between their means overflows."""
    return (heavy.centre + heavy.offset) * (1 - fraction) + (light.centre + light.offset) * fraction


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


def extreme(pick: Callable[[float, float], float], left: float, right: float) -> float:
    """`pick(left, right)`: an int if both are, else a float, whichever of the two wins."""
    winner = pick(left, right)
    return winner if type(left) is type(right) else as_float(winner)


def mean(summary: Summary) -> Field:
    """The mean, or NaN where there are no values or their weights overflow."""
    with np.errstate(all="ignore"):
        # One infinity wins, and two of opposite signs give NaN, as they would in a sum.
        infinity = _as_float(summary.low) + _as_float(summary.high)
        means = _where(is_finite(summary), summary.centre + summary.offset, infinity)
    return _where(summary.weight < math.inf, means, math.nan)


def variance(summary: Summary, ddof: int) -> Field:
    """The variance, with the weights as frequencies, or NaN where there is none."""
    is_defined = is_finite(summary) & outweighs(summary, ddof) & (summary.weight < math.inf)
    return summary.squares / _where(is_defined, summary.weight - ddof, math.nan)


def outweighs(summary: Summary, ddof: int) -> Field:
    """Whether the weights add up to more than `ddof`, and by more than their rounding."""
    return summary.weight > ddof * (1 + _ROUNDING_OF_WEIGHTS)


def is_finite(summary: Summary) -> Field:
    """Whether there are values, and none that is infinite as a float."""
    return (summary.low >= -sys.float_info.max) & (summary.high <= sys.float_info.max)


def _as_float(field: Field) -> Field:
    return as_float(field) if isinstance(field, int) else field


def _where(condition: Field, chosen: Field, otherwise: Field) -> Field:
    """`np.where`, except that Python numbers stay so."""
    if isinstance(condition, np.ndarray):
        return np.where(condition, chosen, otherwise)
    return chosen if condition else otherwise
