"""The reducer that keeps every value."""

import math
from collections.abc import Sequence

import numpy as np

from rlmetrics._base.arrays import Array, join
from rlmetrics.reducers.base import Form, Reducer, Traits, built_in

Chunks = tuple[Array, ...]


@built_in()
class Concat(Reducer):
    """Arrays joined along their first axis, rank by rank in arrival order.

    It keeps NaN and dtype and ignores weights, so that item i is still sample i.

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
        # Each chunk is kept over twice as long as the next. That leaves few chunks, and copies a
        # value a logarithmic number of times, where one growing array would copy it every time.
        chunks = list(left)
        for chunk in right:
            if chunks and chunk.shape == (0,):
                continue
            while chunks and (
                len(chunks[-1]) <= 2 * len(chunk) or chunks[-1].shape[1:] != chunk.shape[1:]
            ):
                chunk = join([chunks.pop(), chunk])
            if len(chunk) or not chunks:
                chunks.append(chunk)
        return tuple(chunks)

    def _merge_many(self, partials: Sequence[Chunks]) -> Chunks:
        chunks = [chunk for partial in partials for chunk in partial]
        return (join(chunks),) if chunks else ()

    def result(self, partial: Chunks) -> Array:
        return join(partial) if partial else np.empty(0)
