"""The fast path: reduce many keys of plain numbers at once."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlmetrics.arrays import NUMBER_TYPES, WHOLE_TYPES
from rlmetrics.reducers.basic import Min
from rlmetrics.towers.leaf import extreme_for


def reduce_numbers(nodes: Sequence[dict[Any, Any]], skip: Any) -> dict[Any, float]:
    """Return what `reduce_leaf` would for each key, but `skip`, that always has plain numbers.

    It may leave out any key, and leaves out all unless the dicts have the same ones in order.
    """
    keys = [*nodes[0]]
    if not all([*node] == keys for node in nodes):
        return {}
    values = [*itertools.chain.from_iterable([node.values() for node in nodes])]
    width, unfit = len(keys), set()
    if not NUMBER_TYPES.issuperset(map(type, values)):
        for index in range(width):
            if not NUMBER_TYPES.issuperset(map(type, values[index::width])):
                values[index::width] = [0.0] * len(nodes)
                unfit.add(keys[index])
    if len(unfit) == width:
        return {}
    try:
        matrix = np.frombuffer(struct.pack(f"{len(values)}d", *values)).reshape(-1, width)
    except (OverflowError, struct.error):
        return {}
    present = matrix == matrix
    with np.errstate(all="ignore"):
        means = np.add.reduce(matrix, where=present) / np.add.reduce(present)
    results = dict(zip(keys, means.tolist()))
    for index, key in enumerate(keys):
        if type(key) is str and key[:1] != "m":
            continue
        if reducer := extreme_for(key):
            numbers = [value for value in values[index::width] if value == value]
            if numbers and WHOLE_TYPES.isdisjoint(map(type, numbers)):
                results[key] = (min if isinstance(reducer, Min) else max)(map(float, numbers))
            elif numbers:
                unfit.add(key)
    for key in (*unfit, skip):
        results.pop(key, None)
    return results
