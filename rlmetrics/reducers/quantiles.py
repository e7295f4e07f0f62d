"""Quantiles in bounded memory: exact for few values, then a sketch of logarithmic buckets."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, as_floats
from rlmetrics._base.checks import real_number
from rlmetrics._base.records import record
from rlmetrics.reducers.base import Reducer, Traits, built_in

_EXACT = 1024

# Saved states hold bucket codes, so these three constants are part of the state format.
_ACCURACY = 0.0099  # Just under 1%, to leave room for rounding.
_WIDTH = math.log((1 + _ACCURACY) / (1 - _ACCURACY))
_BIAS = 40_000  # Lifts the bucket of the smallest float above 0, so that codes sort as values do.


@record
class Sketch(NamedTuple):
    below: int  # How many values were -inf.
    above: int
    low: float  # The finite extrema.
    high: float
    items: Array  # The finite values themselves while `counts` is None, and then bucket codes.
    counts: Array | None


@built_in("_qs", "_keys")
class Quantiles(Reducer):
    """The quantiles `qs`, each from 0 to 1, under keys such as `"p50"` and `"p99.9"`.

    They equal `np.quantile` up to 1,024 finite values, and are within 1% beyond that.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"t": [30, 10]}, {"t": 20}], rules={"t": Quantiles(0.5, 0.99)})
    {'t': {'p50': 20.0, 'p99': 29.8}}
    """

    _traits = Traits(keeps=_EXACT)

    def __init__(self, *qs: float) -> None:
        self._qs = [real_number("Each quantile in qs", q, maximum=1) for q in qs]
        self._keys = [f"p{100 * q:.12g}" for q in self._qs]
        if not qs or len(set(self._keys)) < len(qs):
            raise ValueError(f"qs must be one or more distinct quantiles, got {qs}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._qs))})"

    def empty(self) -> Sketch:
        return Sketch(0, 0, math.inf, -math.inf, np.empty(0), None)

    def partial(self, values: Array, weights: Array | None) -> Sketch:
        values = as_floats(values)
        finite = values[np.isfinite(values)]
        below = int((values == -np.inf).sum()) if len(finite) < len(values) else 0
        low, high = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
        return self._merge_many(
            [Sketch(below, len(values) - len(finite) - below, low, high, finite, None)]
        )

    def merge(self, left: Sketch, right: Sketch) -> Sketch:
        return self._merge_many([left, right])

    def _merge_many(self, partials: Sequence[Sketch]) -> Sketch:
        below, above, lows, highs, items, all_counts = zip(*partials)
        head = sum(below), sum(above), min(lows), max(highs)
        values = np.concatenate([np.empty(0), *(i for i, c in zip(items, all_counts) if c is None)])
        bucketed = [(i, c) for i, c in zip(items, all_counts) if c is not None]
        if not bucketed and len(values) <= _EXACT:
            return Sketch(*head, values, None)
        codes, counts = map(np.concatenate, zip((_encode(values), np.ones(len(values))), *bucketed))
        first = codes.min()
        totals = np.bincount(codes - first, counts)
        used = np.flatnonzero(totals)
        narrowest = np.min_scalar_type(int(totals.max()))
        return Sketch(*head, (used + first).astype(np.int32), totals[used].astype(narrowest))

    def result(self, partial: Sketch) -> dict[str, float]:
        below, above, low, high, items, counts = partial
        if counts is None:
            values, counts = np.sort(items), np.ones(len(items), np.int64)
        else:
            # One value leaves each outermost bucket, to stand as the exact extreme.
            values = np.concatenate([[low], np.clip(_decode(items), low, high), [high]])
            counts = np.concatenate([[1], counts.astype(np.int64), [1]])
            counts[1] -= 1
            counts[-2] -= 1
        values = np.concatenate([[-np.inf], values, [np.inf]])
        ends = np.cumsum(np.concatenate([[below], counts, [above]]))
        return {key: _quantile(values, ends, q) for key, q in zip(self._keys, self._qs)}


def _encode(values: Array) -> Array:
    buckets = np.ceil(np.log(np.abs(values), where=values != 0, out=np.zeros(len(values))) / _WIDTH)
    codes: Array = (np.sign(values) * (buckets + _BIAS)).astype(np.int32)
    return codes


def _decode(codes: Array) -> Any:
    """The value that is within the accuracy of both edges of each bucket."""
    with np.errstate(all="ignore"):
        return np.sign(codes) * np.exp((np.abs(codes) - _BIAS) * _WIDTH + math.log(1 - _ACCURACY))


def _quantile(values: Array, ends: Array, q: float) -> float:
    """Interpolate as numpy does, in sorted `values` whose running counts are `ends`."""
    if not ends[-1]:
        return math.nan
    rank = (int(ends[-1]) - 1) * q
    lower, upper = values[ends.searchsorted([math.floor(rank), math.ceil(rank)], "right")].tolist()
    part, gap = rank % 1, upper - lower
    if not math.isfinite(gap):
        return float(lower * (1 - part) + upper * part if part else lower)
    return float(lower + gap * part if part < 0.5 else upper - gap * (1 - part))
