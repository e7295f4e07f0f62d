"""Accelerator: calls with the same leaves are the rows of a table, which `zip` turns at once."""

import operator
from collections.abc import Sequence

from rlmetrics._base.adapter import grouped
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.columns import Column


def columns_of(calls: Sequence[Call]) -> list[Column] | None:
    """What `columns.columns_of` gives, or None if a leaf is in two tables and would lose order."""
    tables = grouped(calls, operator.attrgetter("leaves"))
    places = set()
    columns = []
    for leaves, rows in tables.items():
        weights = [call.weight for call in rows]
        steps = [call.step for call in rows]
        for leaf, values in zip(leaves, zip(*[call.values for call in rows])):
            if (leaf.path, leaf.kind) in places:
                return None
            places.add((leaf.path, leaf.kind))
            columns.append(Column(leaf, values, weights, steps))
    return columns
