"""The Normalizer's arithmetic, for the update and the call that are made on every env step.

These functions keep no state, so no result depends on when the moments were read or saved. Where
a fast path returns None, the plain methods of `Moments` do the work. They are called on the class,
since the marks of `_copies` have no say here.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from rlmetrics._base.arrays import BLOCK, Array, as_floats
from rlmetrics._base.summary import Summary, pool
from rlmetrics.moments import Moments

# Up to this many values, numpy's cost for each call outweighs its cost for each value.
_SMALL = 2048
# A larger batch is not copied whole: the plain path scans it in blocks.
_LARGEST = 8 * BLOCK
# Up to this many rows and features, one sort costs less than two reductions.
_ROWS_TO_SORT = 16
_FEATURES_TO_SORT = 32
# Rows of up to this many features are slow to broadcast over, so several are laid end to end.
_SHORT_ROW = 64
_MOST_ROWS_JOINED = 64

_FLOAT64 = np.dtype(np.float64)


@dataclass(slots=True)
class Operands:
    """The arrays of `np.clip((x - shift) / scale, low, high)`: a `Scaling`, as numpy is fastest.

    The bounds are 0-d once every feature has two values.
    """

    shift: Array
    scale: Array
    low: Array
    high: Array


def extended(moments: Moments, batch: Array) -> Moments:
    """Return `moments` with the finite values of one observation or a batch of them added."""
    batch_axes = batch.ndim - len(moments._shape)
    if batch_axes != 1:
        batch = batch.reshape(math.prod(batch.shape[:batch_axes]), *moments._shape)
    with np.errstate(all="ignore"):
        result = _extended_quickly(moments, batch)
    if result is not None:
        return result
    infinite = np.isinf(as_floats(batch) if batch.dtype.hasobject else batch)
    if infinite.any():
        batch = np.where(infinite, np.nan, batch)
    return Moments.merge(moments, Moments.of(batch, axis=0))


def _extended_quickly(moments: Moments, batch: Array) -> Moments | None:
    """`moments.merge(Moments.of(batch, axis=0))`, if all is finite."""
    size = len(batch)
    if not moments._shape or not 0 < batch.size <= _LARGEST or batch.dtype.hasobject:
        return None
    # Sums about the old centre lose at most one bit, as long as the old rows outnumber the new.
    if size > moments._seen:
        return None
    merged = _with_rows(moments._summary, _copy_as_rows(batch))
    # One product finds any NaN or infinity. `low` is NaN for a feature with no value yet.
    if not math.isfinite(merged.squares.dot(merged.low)):
        return None
    seen = moments._seen + size
    # Until the rows double again, the mean stays within about a deviation of the new centre.
    passed_power_of_two = seen.bit_length() > moments._seen.bit_length()
    if passed_power_of_two:
        merged = _recentred(merged)
    return Moments._from_parts(merged, seen, moments._shape)


def _copy_as_rows(batch: Array) -> Array:
    """A float64 copy of shape (rows, features)."""
    if batch.ndim > 2:
        batch = batch.reshape(len(batch), -1)
    # numpy is only fast along the axis that is contiguous, so make that the longer one.
    if batch.size <= _SMALL or len(batch) < batch.shape[1]:
        return batch.astype(_FLOAT64, "C")
    return batch.astype(_FLOAT64, "F")


def _with_rows(old: Summary, rows: Array) -> Summary:
    """The summary of `old` and `rows` together, about the old centre. It overwrites `rows`."""
    new_size, new_weight = _as_arrays(len(rows), float(len(rows)))
    size = old.size + new_size
    weight = old.weight + new_weight
    low, high = _extrema(old, rows)
    rows -= old.centre
    total, new_squares = _sums(rows)
    old_total = old.weight * old.offset
    total += old_total
    offset = total / weight
    squares = old.squares + (new_squares + old_total * old.offset - total * offset)
    return Summary(size, weight, old.centre, offset, squares, low, high)


def _extrema(old: Summary, rows: Array) -> tuple[Array, Array]:
    """Each feature's least and greatest value in `old` and `rows`.

    It may sort each column of `rows` in place, which leaves their sums as they are.
    """
    size, features = rows.shape
    if size <= _ROWS_TO_SORT and features <= _FEATURES_TO_SORT:
        rows.sort(0)
        low = rows[0]
        high = rows[-1]
    else:
        low = np.minimum.reduce(rows)
        high = np.maximum.reduce(rows)
    return np.minimum(old.low, low), np.maximum(old.high, high)


def _sums(rows: Array) -> tuple[Array, Array]:
    """The sum and the sum of squares of each column."""
    if rows.size <= _SMALL:
        ones = _ones(len(rows))
        return ones.dot(rows), ones.dot(rows * rows)
    return np.add.reduce(rows), np.einsum("ij,ij->j", rows, rows)


def _recentred(old: Summary) -> Summary:
    """The same summary, with its centre moved to its mean."""
    centre = old.centre + old.offset
    return old._replace(centre=centre, offset=old.offset - (centre - old.centre))


def operands(first: Moments, second: Moments, eps: float, clip: float) -> Operands:
    """What scales by the moments of both together. The caller silences numpy."""
    mean_and_std = _mean_and_std(first, second)
    if mean_and_std is not None:
        mean, std = mean_and_std
        least_scale, low, high = _as_arrays(eps, -clip, clip)
        return Operands(mean, np.maximum(std, least_scale), low, high)
    moments = Moments.merge(first, second)
    ready = moments.count >= 2  # Any other feature is left as it is.
    return Operands(
        shift=np.where(ready, moments.mean, 0.0),
        scale=np.where(ready, np.maximum(moments.std(), eps), 1.0),
        low=np.where(ready, -clip, -np.inf),
        high=np.where(ready, clip, np.inf),
    )


def _mean_and_std(first: Moments, second: Moments) -> tuple[Array, Array] | None:
    """The mean and deviation of `first.merge(second)`.

    It is None unless the one with more rows has at least two values of every feature.
    """
    if second._seen > first._seen:
        return _mean_and_std(second, first)
    shape = first._shape
    heavy = first._summary
    weight = heavy.weight
    # `argmin` is several times faster than `min` on a short array.
    if not shape or not len(weight) or weight.item(weight.argmin()) < 2:
        return None
    if second._seen:
        light = second._summary
        weight = heavy.weight + light.weight
        # The pooled centre is the mean, and the offset only what rounding took from it.
        mean, _, squares = pool(heavy, light, light.weight / weight)
    else:
        mean = heavy.centre + heavy.offset
        squares = heavy.squares
    std = np.sqrt(squares / weight)
    if len(shape) == 1:
        return mean, std
    return mean.reshape(shape), std.reshape(shape)


def scaled(array: Array, operands: Operands) -> Array:
    """`np.clip((array - shift) / scale, low, high)`, worked out in float64, as `array`'s floats.

    The caller silences numpy.
    """
    dtype = array.dtype if array.dtype.kind == "f" else np.float32
    if array.dtype.hasobject:  # Integers beyond int64.
        array = as_floats(array)
    shift = operands.shift
    scale = operands.scale
    result = array.astype(_FLOAT64, "C")
    rows = result
    if result.size > _SMALL and shift.size <= _SHORT_ROW and operands.high.ndim == 0:
        row_count = result.size // shift.size
        rows_joined = math.gcd(row_count, _MOST_ROWS_JOINED)  # So that none is left over.
        rows = result.reshape(-1, rows_joined * shift.size)
        shift = np.tile(shift.ravel(), rows_joined)
        scale = np.tile(scale.ravel(), rows_joined)
    rows -= shift
    rows /= scale
    rows.clip(operands.low, operands.high, out=rows)
    return result.astype(dtype, copy=False)  # `rows` is a view of `result`.


@functools.lru_cache(maxsize=64, typed=True)
def _as_arrays(*numbers: float) -> list[Array]:
    """0-d arrays, which numpy takes twice as fast as Python numbers. Never write to them."""
    return [np.array(number) for number in numbers]


@functools.lru_cache(maxsize=16)
def _ones(size: int) -> Array:
    return np.ones(size)
