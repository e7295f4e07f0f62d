"""Accelerator: trees of one layout whose leaves are all means become the packed rows of a table."""

import struct
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES
from rlmetrics._base.weights import is_plain_weight
from rlmetrics._reduction import fast_scalars
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.ledger import Ledger
from rlmetrics._reduction.rules import Leaf
from rlmetrics.reducers.basic import Mean, Total

# How often one backlog tries to start a table. If each call has other keys, tables do not pay.
_MOST_TRIES = 32
_BYTES_PER_ROW = 48  # Beside its numbers.
_MEAN_OF_ROWS = Mean(axis=0)


class _Layout(NamedTuple):
    """The keys of a dict, and the layouts of the dicts in it."""

    keys: tuple[str, ...]
    below: tuple["_Layout | None", ...]  # For each key, None for a leaf. Empty if all are leaves.


def _layout_of(node: Any) -> _Layout | None:
    """None unless it is a plain dict with only str keys: 1.0 and True would pass for the key 1."""
    if type(node) is not dict or not all(isinstance(key, str) for key in node):
        return None
    below = tuple(map(_layout_of, node.values()))
    return _Layout(tuple(node), below if any(below) else ())


def _collect(layout: _Layout, node: dict[Any, Any], values: list[Any]) -> bool:
    """Append the leaves of `node`, whose own keys fit. False if a dict inside it does not fit."""
    if not layout.below:
        values += node.values()
        return True
    for inner, value in zip(layout.below, node.values()):
        if inner is None:
            values.append(value)
            continue
        has_keys = type(value) is dict and tuple(value) == inner.keys
        if not (has_keys and _collect(inner, value, values)):
            return False
    return True


class Table:
    """Calls with the same leaves, as one item of the backlog. That loses only their order."""

    def __init__(self, layout: _Layout, leaves: tuple[Leaf, ...]) -> None:
        self._layout = layout
        self._leaves = leaves
        self._format = struct.Struct(f"{1 + len(leaves)}d")  # The weight, and then the values.
        self._rows: list[bytes] = []
        self.bytes_per_row = _BYTES_PER_ROW + self._format.size

    def take(self, tree: dict[Any, Any], weight: float) -> bool:
        """Make a row of a tree that has the right keys at its top, if it has only numbers."""
        values: list[Any] = []
        if not _collect(self._layout, tree, values):
            return False
        if not NUMBER_TYPES.issuperset(map(type, values)):
            values = fast_scalars.as_numbers(values)
            if not NUMBER_TYPES.issuperset(map(type, values)):
                return False
        try:
            self._rows.append(self._format.pack(weight, *values))
        except (OverflowError, struct.error):  # An int beyond float64.
            return False
        return True

    def size(self) -> int:
        return self.bytes_per_row * len(self._rows)

    def fold(self) -> Ledger:
        """The ledger of all rows: their mean along the first axis, with a key for each column."""
        rows = np.frombuffer(b"".join(self._rows)).reshape(len(self._rows), -1)
        has_weight = rows[:, 0] > 0
        rows = rows[has_weight]
        height, width = rows.shape
        if height > width:  # A long sum keeps its digits only along the contiguous axis.
            rows = np.asfortranarray(rows)
        weights = rows[:, :1]
        values = rows[:, 1:]
        total = _MEAN_OF_ROWS.partial(values, weights)
        columns = map(Total, total.weighted_sum.tolist(), total.weight.tolist())
        nans = np.isnan(values).sum(axis=0).tolist()
        return Ledger(
            {key: column for leaf, column in zip(self._leaves, columns) for key in leaf.keys},
            {leaf.name: count for leaf, count in zip(self._leaves, nans) if count},
        )


class Tables:
    """The tables of one backlog that take more rows, by the keys at the top of their trees."""

    def __init__(self) -> None:
        self._by_keys: dict[tuple[Any, ...], list[Table]] = {}
        self._tries = 0
        self.size = 0  # About how many bytes the rows from `take` have added to the backlog.

    def take(self, tree: Any, weight: Any) -> bool:
        """Make a row of the arguments of `add`, if there is a table for them."""
        if weight is None:
            weight = 1.0
        elif not is_plain_weight(weight):
            return False
        if type(tree) is dict:
            for table in self._by_keys.get(tuple(tree), ()):
                if table.take(tree, weight):
                    self.size += table.bytes_per_row
                    return True
        return False

    def new_table(self, tree: Any, call: Call) -> Table | None:
        """A table whose first row is a call of plain numbers that was read from `tree`."""
        if self._tries >= _MOST_TRIES or not all(leaf.rule.is_mean for leaf in call.leaves):
            return None
        self._tries += 1
        layout = _layout_of(tree)
        if layout is None or not call.leaves:
            return None
        table = Table(layout, call.leaves)
        weight = call.weight if isinstance(call.weight, float) else 1.0
        return table if table.take(tree, weight) else None

    def open(self, tree: dict[Any, Any], table: Table) -> None:
        """Let a table that is in the backlog take more trees like this one."""
        self._by_keys.setdefault(tuple(tree), []).append(table)
