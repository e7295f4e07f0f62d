"""Walk a tree to its leaves, and find the rule of each."""

from typing import Any, NamedTuple

from rlmetrics._engine.rules import NONE, NUMBER, STRING
from rlmetrics._reduction.rules import Leaf, Rules
from rlmetrics.trees import leaves


class Walk(NamedTuple):
    """The leaves of one tree, and their values as they were given."""

    leaves: list[Leaf]
    values: list[Any]
    unchecked: list[int]  # The indices of the values that become a call's `special` ones.


def walk(tree: Any, rules: Rules, skip_strings: bool) -> Walk:
    found = leaves(tree)
    return Walk(
        leaves=[rules.leaf(path, kind_of(value, skip_strings)) for path, value in found],
        values=[value for _, value in found],
        unchecked=list(range(len(found))),
    )


def kind_of(value: Any, skip_strings: bool) -> str:
    """The kind of a leaf. In a call of weight 0 a string is skipped, as None is."""
    if value is None:
        return NONE
    if isinstance(value, str):
        return NONE if skip_strings else STRING
    return NUMBER
