"""The reducer of quantiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, as_floats
from rlmetrics._base.checks import real_number
from rlmetrics.reducers.base import Reducer, Traits, built_in

MOST_EXACT = 1024

# Saved states hold bucket codes, so these three constants are part of the state format.
_ACCURACY = 0.0099  # Just under 1%, to leave room for rounding.
_WIDTH = math.log((1 + _ACCURACY) / (1 - _ACCURACY))  # Of a bucket, on the log scale.
_BIAS = 40_000  # Lifts the bucket of the smallest float above 0, so that codes sort as values do.


class Sketch(NamedTuple):
    """The partial of `Quantiles`."""

    below: int  # How many values were -inf.
    above: int  # How many were inf.
    low: float  # The finite extrema.
    high: float
    items: Array  # The finite values themselves while `counts` is None, and then bucket codes.
    counts: Array | None


@built_in("_qs", "_keys")
class Quantiles(Reducer):
    """A dict of quantiles, under keys such as `"p50"` and `"p99.9"`. It ignores weights above 0.

    They equal `np.quantile` up to 1,024 finite values, and are within 1% beyond that.

    Args:
        *qs: One or more distinct quantiles, each from 0 to 1.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"t": [30, 10]}, {"t": 20}], rules={"t": Quantiles(0.5, 0.99)})
    {'t': {'p50': 20.0, 'p99': 29.8}}
    """

    _traits = Traits(keeps=MOST_EXACT)

    def __init__(self, *qs: float) -> None:
        self._qs = [real_number("Each quantile in qs", q, maximum=1) for q in qs]
        self._keys = [f"p{100 * q:.12g}" for q in self._qs]
        if not qs or len(set(self._keys)) < len(qs):
            raise ValueError(f"qs must be one or more distinct quantiles, got {qs}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._qs))})"

    def empty(self) -> Any:
        return tuple(
            Sketch(below=0, above=0, low=np.inf, high=-np.inf, items=np.empty(0), counts=None)
        )

    def partial(self, values: Array, weights: Array | None) -> Any:
        return tuple(_sketch_of(as_floats(values)))

    def merge(self, left: Any, right: Any) -> Any:
        return self._merge_many([left, right])

    def result(self, partial: Any) -> dict[str, float]:
        return dict(zip(self._keys, _quantiles_of(Sketch(*partial), self._qs)))

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        return tuple(_merge_sketches([Sketch(*partial) for partial in partials]))


def _sketch_of(values: Array) -> Sketch:
    """The sketch of flat float64 values without NaN."""
    finite = values[np.isfinite(values)]
    infinities = len(values) - len(finite)
    below = int(np.count_nonzero(values == -np.inf)) if infinities else 0
    low = float(finite.min(initial=np.inf))
    high = float(finite.max(initial=-np.inf))
    return _merge_sketches([Sketch(below, infinities - below, low, high, finite, None)])


def _merge_sketches(sketches: Sequence[Sketch]) -> Sketch:
    exact = [sketch.items for sketch in sketches if sketch.counts is None]
    buckets = [(sketch.items, sketch.counts) for sketch in sketches if sketch.counts is not None]
    items = np.concatenate([np.empty(0), *exact])
    counts = None
    if buckets or len(items) > MOST_EXACT:
        buckets.append((_encode(items), np.ones(len(items))))
        items, counts = _add_buckets(buckets)
    return Sketch(
        below=sum(sketch.below for sketch in sketches),
        above=sum(sketch.above for sketch in sketches),
        low=min(sketch.low for sketch in sketches),
        high=max(sketch.high for sketch in sketches),
        items=items,
        counts=counts,
    )


def _add_buckets(buckets: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The distinct codes in order, and their total counts in the narrowest type that holds them."""
    codes = np.concatenate([codes for codes, _ in buckets])
    counts = np.concatenate([counts for _, counts in buckets])
    first_code = codes.min()
    totals = np.bincount(codes - first_code, counts)
    used = np.flatnonzero(totals)
    narrowest = np.min_scalar_type(int(totals.max()))
    return (used + first_code).astype(np.int32), totals[used].astype(narrowest)


def _encode(values: Array) -> Array:
    logs = np.log(np.abs(values), where=values != 0, out=np.zeros(len(values)))
    codes: Array = np.sign(values) * (np.ceil(logs / _WIDTH) + _BIAS)
    return codes.astype(np.int32)


def _decode(codes: Array) -> Array:
    """The value that is within the accuracy of both edges of each bucket."""
    logs = (np.abs(codes) - _BIAS) * _WIDTH + math.log(1 - _ACCURACY)
    with np.errstate(all="ignore"):
        values: Array = np.sign(codes) * np.exp(logs)
    return values


def _quantiles_of(sketch: Sketch, qs: Sequence[float]) -> list[float]:
    finite_values, finite_counts = _sorted_values(sketch)
    values = np.concatenate([[-np.inf], finite_values, [np.inf]])
    ends = np.cumsum(np.concatenate([[sketch.below], finite_counts, [sketch.above]]))
    return [_quantile(values, ends, q) for q in qs]


def _sorted_values(sketch: Sketch) -> tuple[Array, Array]:
    """The finite values in order, and how often each one occurs."""
    if sketch.counts is None:
        return np.sort(sketch.items), np.ones(len(sketch.items), np.int64)
    values = np.clip(_decode(sketch.items), sketch.low, sketch.high)
    # One value leaves each outermost bucket, and is replaced by the exact extreme.
    counts = sketch.counts.astype(np.int64)
    counts[0] -= 1
    counts[-1] -= 1
    return np.concatenate([[sketch.low], values, [sketch.high]]), np.concatenate([[1], counts, [1]])


def _quantile(values: Array, ends: Array, q: float) -> float:
    """Interpolate as numpy does, in sorted `values` whose running counts are `ends`."""
    total = int(ends[-1])
    if not total:
        return math.nan
    position = (total - 1) * q
    fraction = position % 1
    lower = float(values[ends.searchsorted(math.floor(position), "right")])
    upper = float(values[ends.searchsorted(math.ceil(position), "right")])
    gap = upper - lower
    if not fraction:
        return lower
    if not math.isfinite(gap):
        return lower * (1 - fraction) + upper * fraction
    if fraction < 0.5:
        return lower + gap * fraction
    return upper - gap * (1 - fraction)
