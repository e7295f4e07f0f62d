"""The arithmetic of mergeable moments."""

import math
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, as_float, as_floats, as_python
from rlmetrics._base.plain_tuples import stored_plain


@stored_plain
class Summary(NamedTuple):
    """Each field is a number, or for column summaries an array with one entry for each feature.

    The mean is `centre + offset`, held in two floats so that merging data with a large mean and a
    small spread loses no digits. An infinity spoils both, and `mean` reads it from the extrema.
    """

    size: Any  # How many values there are.
    weight: Any
    centre: Any
    offset: Any
    squares: Any  # The weighted sum of squared deviations from the mean.
    low: Any
    high: Any


EMPTY = Summary(0, 0.0, 0.0, 0.0, 0.0, math.nan, math.nan)


def of_values(values: Array, weights: Array | None = None) -> Summary:
    """Summarise a flat, widened array that has no NaN. Weights are positive."""
    if not len(values):
        return EMPTY
    low, high = as_python(values.min()), as_python(values.max())
    values = as_floats(values)
    with np.errstate(all="ignore"):
        weight = float(len(values) if weights is None else weights.sum())
        rough = float((values if weights is None else values * weights).sum()) / weight
        # Held within the extrema, equal values get their exact mean and a deviation of exactly 0.
        centre = min(max(rough, as_float(low)), as_float(high))
        deviations = values - centre
        weighted = deviations if weights is None else deviations * weights
        offset = float(weighted.sum()) / weight
        squares = float(np.multiply(weighted, deviations, out=deviations).sum())
    if squares < math.inf:
        squares = max(squares - weight * offset * offset, 0.0)
    return Summary(len(values), weight, centre, offset, squares, low, high)


def of_columns(rows: Array) -> Summary:
    """Summarise an array of shape (rows, features) for each feature, skipping NaN."""
    size, features = rows.shape
    if not size:
        return Summary._make(np.full(features, field) for field in EMPTY)
    # numpy is only fast along the axis that is contiguous, so make that the longer one.
    rows = as_floats(np.asfortranarray(rows) if size > features else rows)
    with np.errstate(all="ignore"):
        low, high, total = np.fmin.reduce(rows), np.fmax.reduce(rows), np.add.reduce(rows)
        count = np.full(features, size)
        missing = np.isnan(rows) if np.isnan(total).any() else None
        if missing is not None:
            count -= missing.sum(axis=0)
            total = np.where(missing, 0.0, rows).sum(axis=0)
        divisor = np.maximum(count, 1)
        centre = np.fmin(np.fmax(total / divisor, low), high)
        deviations = rows - centre
        if missing is not None:
            deviations[missing] = 0.0
        offset = np.add.reduce(deviations) / divisor
        squares = np.einsum("ij,ij->j", deviations, deviations)
        squares = np.fmax(squares - count * offset * offset, 0.0 * squares)
    return Summary(count, count.astype(np.float64), centre, offset, squares, low, high)


def merge(left: Summary, right: Summary) -> Summary:
    """Merge two summaries of values."""
    left, right = Summary(*left), Summary(*right)
    if not (left.size and right.size):
        return left if left.size else right
    heavy, light = (left, right) if left.weight >= right.weight else (right, left)
    weight = left.weight + right.weight
    share = light.weight / weight
    if math.isinf(light.centre - heavy.centre):  # The means are further apart than float64 can say.
        pooled = heavy.centre * (1 - share) + light.centre * share, 0.0, math.inf
    else:
        pooled = pool(heavy, light, share)
    low, high = extreme(min, left.low, right.low), extreme(max, left.high, right.high)
    return Summary(left.size + right.size, weight, *pooled, low, high)


def merge_columns(left: Summary, right: Summary) -> Summary:
    """Merge two column summaries of one shape."""
    heavy, light = left, right = Summary(*left), Summary(*right)
    swap = right.size > left.size
    if swap.any():
        heavy = Summary._make(np.where(swap, b, a) for a, b in zip(left, right))
        light = Summary._make(np.where(swap, a, b) for a, b in zip(left, right))
    weight = left.weight + right.weight
    with np.errstate(all="ignore"):
        pooled = pool(heavy, light, light.weight / np.maximum(weight, 1.0))
    low, high = np.fmin(left.low, right.low), np.fmax(left.high, right.high)
    return Summary(left.size + right.size, weight, *pooled, low, high)


def pool(heavy: Summary, light: Summary, share: Any) -> tuple[Any, Any, Any]:
    """Chan's update. It starts from the heavier side, where the correction is the smaller."""
    gap = (light.centre - heavy.centre) + (light.offset - heavy.offset)
    move = gap * share
    offset = heavy.offset + move
    centre = heavy.centre + offset
    return (
        centre,
        offset - (centre - heavy.centre),
        heavy.squares + light.squares + move * gap * heavy.weight,
    )


def extreme(pick: Any, left: Any, right: Any) -> Any:
    """`pick(left, right)`: an int if both are, else a float, whichever of the two wins."""
    winner = pick(left, right)
    return winner if type(left) is type(right) else as_float(winner)


def mean(summary: Summary) -> Any:
    """The mean, as a float or a new array."""
    count, _, centre, offset, _, low, high = summary
    if not isinstance(count, np.ndarray):
        low, high = as_float(low), as_float(high)
        return centre + offset if math.isfinite(low) and math.isfinite(high) else low + high
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(low) & np.isfinite(high), centre + offset, low + high)


def variance(summary: Summary, ddof: int) -> Any:
    """The variance under frequency weights, as a float or a new array."""
    count, weight, _, _, squares, low, high = summary
    if not isinstance(count, np.ndarray):
        finite = math.isfinite(as_float(low)) and math.isfinite(as_float(high))
        # Weights that add up to ddof may round to just above it.
        return squares / (weight - ddof) if finite and weight > ddof * (1 + 1e-12) else math.nan
    with np.errstate(all="ignore"):
        defined = (weight > ddof) & np.isfinite(low) & np.isfinite(high)
        return np.where(defined, squares / (weight - ddof), np.nan)
