"""Accelerator: `zip` turns all calls that have the same leaves into columns at once."""

import operator
from collections.abc import Sequence

from rlmetrics._base.adapter import grouped
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.columns import Column


def columns_of(calls: Sequence[Call]) -> list[Column] | None:
    """What `columns.columns_of` gives, or None if two groups share a leaf, losing its order."""
    groups = grouped(calls, operator.attrgetter("leaves"))
    seen = set()
    columns = []
    for leaves, group in groups.items():
        weights = [call.weight for call in group]
        steps = [call.step for call in group]
        for leaf, values in zip(leaves, zip(*[call.values for call in group])):
            if (leaf.path, leaf.kind) in seen:
                return None
            seen.add((leaf.path, leaf.kind))
            columns.append(Column(leaf, values, weights, steps))
    return columns
