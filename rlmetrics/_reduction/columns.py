"""Sort the values of many calls into one column for each leaf."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlmetrics._base.weights import Weight
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.rules import Leaf
from rlmetrics.trees import Path


class Column(NamedTuple):
    """The values of one leaf in order of arrival, each with the weight and step of its call."""

    leaf: Leaf
    values: Sequence[Any]
    weights: Sequence[Weight]
    steps: Sequence[int]

    def has_weights(self) -> bool:
        return self.weights.count(None) < len(self.weights)


_ColumnFields = tuple[Leaf, list[Any], list[Weight], list[int]]  # While they still grow.


def columns_of(calls: Sequence[Call]) -> list[Column]:
    """The columns in order of first appearance."""
    found: dict[tuple[Path, str], _ColumnFields] = {}
    for call in calls:
        for leaf, value in zip(call.leaves, call.values):
            path_and_kind = leaf.path, leaf.kind
            if path_and_kind not in found:
                found[path_and_kind] = leaf, [], [], []
            _, values, weights, steps = found[path_and_kind]
            values.append(value)
            weights.append(call.weight)
            steps.append(call.step)
    return [Column(*fields) for fields in found.values()]
