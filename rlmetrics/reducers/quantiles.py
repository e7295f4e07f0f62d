"""The reducer of quantiles, which counts how often each value occurs.

Where there are too many distinct values, it drops the low bits of their float64, so that near ones
share a bucket. It sets the lowest bit that it keeps if any that it drops was set. So dropping bits
twice equals dropping them once, the split does not matter, and 0, 0.5 and 1 stay exact.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, as_floats
from rlmetrics._base.checks import real_number
from rlmetrics.reducers.base import Reducer, Traits, built_in

_MOST_BUCKETS = 2048
# This leaves 7 bits of the mantissa, and so an error under 1%. From there on, buckets are added.
_MOST_DROPPED = 45


class _Buckets(NamedTuple):
    """The partial of `Quantiles`, which is held as a plain tuple."""

    values: Array  # Distinct and in order. They are float32 where that loses nothing.
    counts: Array  # How many values each stands for.
    dropped: int  # How many low bits the values have lost.
    low: float  # The exact extrema.
    high: float


@built_in("_qs", "_keys")
class Quantiles(Reducer):
    """A dict of quantiles, under keys such as `"p50"` and `"p99.9"`. It ignores weights above 0.

    They equal `np.quantile` up to 2,048 distinct values, however often each occurs. Beyond that
    they are as fine as 2,048 buckets allow, and within 1%.

    Args:
        *qs: One or more distinct quantiles, each from 0 to 1.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"t": [30, 10]}, {"t": 20}], rules={"t": Quantiles(0.5, 0.99)})
    {'t': {'p50': 20.0, 'p99': 29.8}}
    >>> reduce_towers([{"won": [0] * 5000 + [1] * 10_000}], rules={"won": Quantiles(0.25, 0.5)})
    {'won': {'p25': 0.0, 'p50': 1.0}}
    """

    _traits = Traits(keeps=_MOST_BUCKETS)

    def __init__(self, *qs: float) -> None:
        self._qs = [real_number("Each quantile in qs", q, maximum=1) for q in qs]
        self._keys = [f"p{100 * q:.12g}" for q in self._qs]
        if not qs or len(set(self._keys)) < len(qs):
            raise ValueError(f"qs must be one or more distinct quantiles, got {qs}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._qs))})"

    def empty(self) -> Any:
        return self.partial(np.empty(0), None)

    def partial(self, values: Array, weights: Array | None) -> Any:
        values = np.sort(as_floats(values))
        low = values.min(initial=math.inf)
        high = values.max(initial=-math.inf)
        return _compacted(_Buckets(values, np.ones(len(values), np.int64), 0, low, high))

    def merge(self, left: Any, right: Any) -> Any:
        return self._merge_many([left, right])

    def result(self, partial: Any) -> dict[str, float]:
        buckets = _Buckets(*partial)
        return {key: _quantile(buckets, q) for key, q in zip(self._keys, self._qs)}

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        all_values, all_counts, dropped, lows, highs = zip(*partials)
        values = np.concatenate(all_values, dtype=np.float64)
        counts = np.concatenate(all_counts, dtype=np.int64)
        order = values.argsort(kind="stable")  # This kind is quick on stretches that are in order.
        joined = _Buckets(values[order], counts[order], max(dropped), min(lows), max(highs))
        return _compacted(joined)


def _compacted(given: _Buckets) -> tuple[Any, ...]:
    """The partial of float64 values that are in order, but may repeat or be too many."""

    def fits(dropped: int) -> bool:
        return bool(np.count_nonzero(_is_new(_rounded(given.values, dropped))) <= _MOST_BUCKETS)

    dropped = given.dropped
    if not fits(dropped):  # Find the fewest bits with which they fit, or else take the most.
        dropped = bisect.bisect_left(range(_MOST_DROPPED), True, lo=dropped, key=fits)
    values = _rounded(given.values, dropped)
    starts = np.flatnonzero(_is_new(values))
    values = values[starts] + 0.0  # -0.0 becomes 0.0, whichever of the two came first.
    counts = np.add.reduceat(given.counts, starts)

    # The narrowest types that lose nothing keep the payload small.
    counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
    if np.array_equal(narrow, values):
        values = narrow
    return tuple(_Buckets(values, counts, dropped, float(given.low), float(given.high)))


def _rounded(values: Array, dropped: int) -> Array:
    """The bucket of each float64. It keeps their order."""
    low_bits = np.uint64((1 << dropped) - 1)
    bits = values.view(np.uint64)
    rounded = bits & low_bits
    rounded += low_bits  # This carries into the lowest kept bit if any of the low bits is set.
    rounded |= bits
    rounded &= ~low_bits
    return rounded.view(np.float64)


def _is_new(values: Array) -> Array:
    """Which of some values that are in order differ from the one before."""
    is_new = np.ones(len(values), bool)
    is_new[1:] = values[1:] != values[:-1]
    return is_new


def _quantile(buckets: _Buckets, q: float) -> float:
    """Interpolate as numpy does, to the bit."""
    if not len(buckets.values):
        return math.nan
    ends = buckets.counts.cumsum(dtype=np.int64)
    last = int(ends[-1]) - 1

    def value_at(rank: int) -> float:
        if rank == 0:
            return buckets.low
        if rank == last:
            return buckets.high
        bucket = float(buckets.values[ends.searchsorted(rank, "right")])
        return min(max(bucket, buckets.low), buckets.high)

    position = last * q
    fraction = position % 1
    lower = value_at(math.floor(position))
    upper = value_at(math.ceil(position))
    gap = upper - lower
    if not fraction:
        return lower
    if not math.isfinite(gap):
        return lower * (1 - fraction) + upper * fraction
    if fraction < 0.5:
        return lower + gap * fraction
    return upper - gap * (1 - fraction)
