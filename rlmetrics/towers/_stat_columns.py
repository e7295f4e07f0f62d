"""The fast path: reduce many keys of plain numbers at once."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, WHOLE_TYPES, Array, floats_of
from rlmetrics.reducers.basic import Max, Min
from rlmetrics.towers.leaf import extreme_for


def reduce_numbers(nodes: Sequence[dict[Any, Any]], skip: Any) -> dict[Any, float]:
    """Return what `reduce_leaf` would for each key, but `skip`, that always has plain numbers.

    It may leave out any key, and leaves out all unless the dicts have the same ones in order.
    """
    if NUMBER_TYPES.isdisjoint(map(type, nodes[0].values())):
        return {}
    keys = [*nodes[0]]
    values: list[Any] = []
    for node in nodes:
        if [*node] != keys:
            return {}
        values += node.values()
    lowest, highest = _extremes(tuple(keys))
    width, unfit = len(keys), [skip]
    if not (NUMBER_TYPES - WHOLE_TYPES).issuperset(map(type, values)):
        for index, is_extreme in enumerate((lowest | highest).tolist()):
            kinds = set(map(type, values[index::width]))
            # An extreme of integers must stay an exact integer.
            if not kinds <= NUMBER_TYPES or (is_extreme and kinds & WHOLE_TYPES):
                values[index::width] = [0.0] * len(nodes)
                unfit.append(keys[index])
    matrix = floats_of(values).reshape(-1, width)
    present = matrix == matrix
    with np.errstate(all="ignore"):
        reduced = np.add.reduce(np.where(present, matrix, 0.0)) / np.add.reduce(present)
    np.copyto(reduced, np.fmin.reduce(matrix), where=lowest)
    np.copyto(reduced, np.fmax.reduce(matrix), where=highest)
    results = dict(zip(keys, reduced.tolist()))
    for key in unfit:
        results.pop(key, None)
    return results


@functools.lru_cache(maxsize=64)
def _extremes(keys: tuple[Any, ...]) -> tuple[Array, ...]:
    """Which keys take the minimum, and which the maximum."""
    return tuple(np.array([isinstance(extreme_for(k), kind) for k in keys]) for kind in (Min, Max))
