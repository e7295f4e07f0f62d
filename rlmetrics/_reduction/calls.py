"""A call: the checked arguments of one `add`, with its arrays on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlmetrics._base.arrays import as_array
from rlmetrics._base.weights import Weight, Weights, check_weight_shape
from rlmetrics._engine.rules import NONE, STRING
from rlmetrics._reduction.rules import Leaf
from rlmetrics._reduction.walking import Walk


class Call(NamedTuple):
    """The leaves of one tree with their values. Its arrays may still be the caller's own."""

    leaves: tuple[Leaf, ...]
    values: Sequence[Any]  # For each leaf a number, a numpy array, a string or None.
    special: Sequence[int]  # The indices of all values but plain numbers under a simple rule.
    weight: Weight
    step: int


def host_call(walk: Walk, weight: Weight, step: int) -> Call:
    """Check the values of a walk that has no remote array."""
    values = walk.values.copy()
    for at in walk.unchecked:
        values[at] = host_value(walk.leaves[at], values[at], weight)
    return Call(tuple(walk.leaves), values, walk.unchecked, weight, step)


def host_value(leaf: Leaf, value: Any, weight: Weight) -> Any:
    """Check one value, and return it as a `Call` holds it."""
    if leaf.kind == NONE:
        return None
    if leaf.kind == STRING:
        return str.__str__(value)
    array = as_array(repr(leaf.name), value)
    if isinstance(weight, Weights) and leaf.rule.takes_weights:
        check_weight_shape(repr(leaf.name), array.shape, weight.shape)
    if leaf.rule.is_simple and not array.ndim:
        return array.item()
    return array
