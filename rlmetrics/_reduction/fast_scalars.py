"""Accelerator: read torch's and JAX's ready scalars as plain numbers, with no array in between."""

from typing import Any

from rlmetrics._base.arrays import NUMBER_TYPES
from rlmetrics._base.frameworks import framework_of
from rlmetrics._reduction.walking import Walk


def as_numbers(values: list[Any]) -> list[Any]:
    """The values with such scalars as numbers, and with all others as they are."""
    for cls in set(map(type, values)):
        if framework := framework_of(cls):
            values = framework.as_numbers(values)
    return values


def with_numbers(walk: Walk) -> Walk:
    """The walk with such scalars as numbers, and with only the other values left unchecked."""
    numbers = as_numbers(walk.values)
    values = walk.values.copy()
    unchecked = []
    for at in walk.unchecked:
        if type(numbers[at]) in NUMBER_TYPES and walk.leaves[at].rule.is_simple:
            values[at] = numbers[at]
        else:
            unchecked.append(at)
    return Walk(walk.leaves, values, unchecked)
