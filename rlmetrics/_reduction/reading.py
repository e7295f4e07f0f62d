"""Read: from the arguments of `add` to a checked call."""

from collections.abc import Callable

from rlmetrics._base.arrays import Values
from rlmetrics._base.checks import whole_number
from rlmetrics._base.shards import LocatedWeight, is_per_element, locate_weight
from rlmetrics._base.shares import Ranks, Share, has_remote_array
from rlmetrics._engine.rules import Key
from rlmetrics._reduction import fast_scalars
from rlmetrics._reduction.calls import Call, host_call
from rlmetrics._reduction.fast_walk import KnownLeaves
from rlmetrics._reduction.remote import RemoteCall, remote_call
from rlmetrics._reduction.rules import Rules
from rlmetrics._reduction.walking import Walk, walk
from rlmetrics.reducers.base import NO_STEP
from rlmetrics.trees import Tree

_LARGEST_STEP = 2**63 - 1


class Reader:
    """Reads calls under one set of rules. It remembers their leaves, but only to be quicker."""

    def __init__(self, rules: Rules, comm: Ranks) -> None:
        self._rules = rules
        self._comm = comm
        self._known = KnownLeaves()

    def read(
        self, tree: Tree, weight: Values | None, step: int, claim: Callable[[list[Key]], None]
    ) -> Call | RemoteCall:
        """Check one call, and wait for no device.

        `claim` raises if the call's keys clash with others. It is not asked twice about a key.
        """
        located_weight = locate_weight(weight)
        # Only the number 0 skips a string. An array of weights is a tuple here, and never equals 0.
        skip_strings = located_weight == 0
        found = self._known.walk(tree, skip_strings)
        if found is None:
            found = walk(tree, self._rules, skip_strings)
            claim([key for leaf in found.leaves for key in leaf.keys])
            self._known.learn(found)
        if not found.unchecked and (located_weight is None or type(located_weight) is float):
            return Call(tuple(found.leaves), found.values, (), located_weight, step)
        return self._check_values(found, located_weight, step)

    def _check_values(self, found: Walk, weight: LocatedWeight, step: int) -> Call | RemoteCall:
        if is_per_element(weight):  # Then even a plain number has a shape to check.
            found = Walk(found.leaves, found.values, list(range(len(found.values))))
        else:
            found = fast_scalars.with_numbers(found)
        if isinstance(weight, Share) or _has_remote_values(found):
            return remote_call(found, weight, step, self._comm)
        return host_call(found, weight, step)


def _has_remote_values(found: Walk) -> bool:
    for at in found.unchecked:
        if has_remote_array(repr(found.leaves[at].name), found.values[at]):
            return True
    return False


def check_step(step: object) -> int:
    if step is None:
        return NO_STEP
    number = whole_number("step", step)
    if not NO_STEP < number <= _LARGEST_STEP:
        raise ValueError(f"step must fit in 64 bits, got {number}.")
    return number
