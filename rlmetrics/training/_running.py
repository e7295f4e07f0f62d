"""The Normalizer's fast path, for the update and the call that are made on every env step.

These functions keep no state, so no result depends on when the moments were read or saved. Where
they return None, the plain methods of `Moments` must do the work. The caller silences numpy.
"""

import functools
import math

import numpy as np

from rlmetrics._base.arrays import BLOCK, Array
from rlmetrics.moments import Moments

# Up to this many values, numpy's cost for each call outweighs its cost for each value.
_SMALL = 2048


@functools.lru_cache(maxsize=16)
def _constants(size: int) -> tuple[Array, Array, Array]:
    """numpy takes a 0-d array twice as fast as a Python number."""
    return np.array(size), np.array(float(size)), np.ones(min(size, _SMALL))


def extended(moments: Moments, rows: Array) -> Moments | None:
    """`moments.merge(Moments.of(rows, axis=0))`, if all is finite."""
    (count, weight, centre, offset, squares, low, high), seen, shape = moments._parts()
    size, values = len(rows), rows.size
    # Sums about the old mean lose at most one bit, as long as the old rows outnumber the new.
    if not shape or size > seen or not 0 < values <= 8 * BLOCK or rows.dtype.hasobject:
        return None
    more_count, more_weight, ones = _constants(size)
    if len(shape) > 1:
        rows = rows.reshape(size, -1)
    # numpy is only fast along the axis that is contiguous, so make that the longer one.
    rows = rows.astype(np.float64, "C" if values <= _SMALL or size < len(count) else "F")
    if size <= 16 and len(count) <= 32:  # Here one sort costs less than two reductions.
        rows.sort(0)
        least, most = rows[0], rows[-1]
    else:
        least, most = np.minimum.reduce(rows), np.maximum.reduce(rows)
    low, high = np.minimum(low, least), np.maximum(high, most)
    rows -= centre
    if values <= _SMALL:
        total, more = ones.dot(rows), ones.dot(rows * rows)
    else:
        total, more = np.add.reduce(rows), np.einsum("ij,ij->j", rows, rows)
    old_total, weight = weight * offset, weight + more_weight
    total += old_total
    moved = total / weight
    squares = squares + (more + old_total * offset - total * moved)
    if not math.isfinite(squares.dot(low)):  # `low` is NaN for a feature with no value yet.
        return None
    if (seen + size).bit_length() > seen.bit_length():
        # Until the rows double again, the mean stays within about a deviation of this centre.
        mean = centre + moved
        centre, moved = mean, moved - (mean - centre)
    fields = count + more_count, weight, centre, moved, squares, low, high
    return Moments._from_parts(fields, seen + size, shape)


def mean_and_std(first: Moments, second: Moments) -> tuple[Array, Array] | None:
    """The mean and deviation of `first.merge(second)`, if one has two values of each feature."""
    (heavy, seen, shape), (light, light_seen, _) = first._parts(), second._parts()
    if light_seen > seen:
        heavy, light, light_seen = light, heavy, seen
    _, weight, centre, offset, squares, _, _ = heavy
    if not shape or not len(weight) or weight[weight.argmin()] < 2:
        return None
    if light_seen:
        _, more_weight, other_centre, other_offset, more, _, _ = light
        gap, total = (other_centre - centre) + (other_offset - offset), weight + more_weight
        move = gap * (more_weight / total)
        offset, squares, weight = offset + move, squares + more + move * gap * weight, total
    mean, std = centre + offset, np.sqrt(squares / weight)
    return (mean, std) if len(shape) == 1 else (mean.reshape(shape), std.reshape(shape))


def scaled(array: Array, shift: Array, scale: Array, low: Array, high: Array) -> Array:
    """`np.clip((array - shift) / scale, low, high)` in float64, to the bit."""
    values = rows = array.astype(np.float64, "C")
    if values.size > _SMALL and shift.size <= 64 and not high.ndim:
        # Short rows are slow to broadcast over, so lay several of them end to end.
        times = math.gcd(values.size // shift.size, 64)
        rows = values.reshape(-1, times * shift.size)
        shift, scale = np.tile(shift.ravel(), times), np.tile(scale.ravel(), times)
    rows -= shift
    rows /= scale
    rows.clip(low, high, rows)
    return values
