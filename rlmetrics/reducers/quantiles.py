"""The reducer of quantiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_floats
from rlmetrics._base.checks import real_number
from rlmetrics.reducers._sketch import MOST_EXACT, Sketch, merge_sketches, quantiles_of, sketch_of
from rlmetrics.reducers.base import Reducer, Traits, built_in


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
        return tuple(sketch_of(as_floats(values)))

    def merge(self, left: Any, right: Any) -> Any:
        return self._merge_many([left, right])

    def result(self, partial: Any) -> dict[str, float]:
        return dict(zip(self._keys, quantiles_of(Sketch(*partial), self._qs)))

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        return tuple(merge_sketches([Sketch(*partial) for partial in partials]))
