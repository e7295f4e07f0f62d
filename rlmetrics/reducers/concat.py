"""The reducer that keeps every value."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rlmetrics._base.arrays import Array, Shape, join, row_shape_of
from rlmetrics.reducers.base import Form, Reducer, Traits, built_in

Chunks = tuple[Array, ...]


@built_in()
class Concat(Reducer):
    """Arrays joined along their first axis, rank by rank in order of arrival.

    It keeps NaN and dtype and ignores weights, so that item i is still sample i. A single number
    is one row, and all rows must have one shape.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"id": [1, 2]}, {"id": 3}], rules={"id": Concat()})
    {'id': array([1, 2, 3])}
    """

    _traits = Traits(Form.RAW, keeps=math.inf)

    def empty(self) -> Chunks:
        return ()

    def partial(self, values: Array, weights: Array | None) -> Chunks:
        return (values.copy(),)

    def merge(self, left: Chunks, right: Chunks) -> Chunks:
        chunks = list(left)
        for chunk in right:
            if chunks and chunk.shape == (0,):  # An empty list has no say in shape or dtype.
                continue
            while chunks and _must_join(chunks[-1], chunk):
                chunk = join([chunks.pop(), chunk])
            if len(chunk) or not chunks:
                chunks.append(chunk)
        return tuple(chunks)

    def result(self, partial: Chunks) -> Array:
        return join(partial) if partial else np.empty(0)

    def _merge_many(self, partials: Sequence[Chunks]) -> Chunks:
        chunks = [chunk for partial in partials for chunk in partial]
        return (join(chunks),) if chunks else ()

    def _row_shape(self, partial: Chunks) -> Shape | None:
        return row_shape_of(partial[0]) if partial else None


def _must_join(earlier: Array, later: Array) -> bool:
    """Whether two neighbours are close in length, or have rows that `join` must refuse.

    So each chunk is over twice as long as the next. That leaves few chunks, and copies a value a
    logarithmic number of times, where one growing array would copy it every time.
    """
    return len(earlier) <= 2 * len(later) or earlier.shape[1:] != later.shape[1:]
