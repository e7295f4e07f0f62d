"""Accelerator: read torch's and JAX's ready scalars as plain numbers, with no array in between."""

from rlmetrics._base.arrays import NUMBER_TYPES
from rlmetrics._base.frameworks import framework_of
from rlmetrics._reduction.walking import Walk


def with_numbers(walk: Walk) -> Walk:
    """The walk with such scalars as numbers, and with only the other values left unchecked."""
    values = walk.values.copy()
    unchecked = []
    for at in walk.unchecked:
        if not walk.leaves[at].rule.is_simple:
            unchecked.append(at)
            continue
        if framework := framework_of(type(values[at])):
            values[at] = framework.as_number(values[at])
        if type(values[at]) not in NUMBER_TYPES:
            unchecked.append(at)
    return Walk(walk.leaves, values, unchecked)
