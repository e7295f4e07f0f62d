"""Calls with arrays that are on a device or spread over processes, and how they reach the host."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.adapter import Framework
from rlmetrics._base.arrays import NUMBER_TYPES, Array, as_array
from rlmetrics._base.frameworks import framework_of
from rlmetrics._base.shards import (
    LocatedWeight,
    assemble_weight,
    check_weight_fits,
    is_per_element,
    own_values,
)
from rlmetrics._base.shares import Ranks, Share, as_share, locate
from rlmetrics._base.weights import Weights
from rlmetrics._engine.rules import NONE, NUMBER, STRING
from rlmetrics._reduction.calls import Call, host_call, host_value
from rlmetrics._reduction.rules import Leaf, Rules
from rlmetrics._reduction.walking import Walk
from rlmetrics.reducers.base import Form

Faults = dict[str, str]  # Why calls were dropped, by the names of their leaves.


class StackedScalar(NamedTuple):
    """A scalar that was copied on its device together with others."""

    stack: Any  # The framework's array that holds them all.
    at: int


class RemoteCall(NamedTuple):
    """A call whose types and shapes are checked, but whose arrays are unread."""

    leaves: tuple[Leaf, ...]
    values: Sequence[Any]  # As in a `Call`; or a framework's array, a `StackedScalar` or a `Share`.
    special: Sequence[int]  # As in a `Call`.
    weight: LocatedWeight
    step: int
    is_held: bool = False  # Its arrays are copies, which any thread may have made.

    def arrays(self) -> Iterator[Any]:
        """Each array among the values and the weight."""
        for value in [*(self.values[at] for at in self.special), self.weight]:
            if isinstance(value, Share):
                yield from (piece.array for piece in value.pieces)
            elif isinstance(value, Weights):
                yield value.array
            elif _is_array(value):
                yield value

    def map(self, change: Callable[[Any], Any]) -> "RemoteCall":
        """The call with `change` applied to each of its `arrays`."""
        values = list(self.values)
        for at in self.special:
            values[at] = _map(change, values[at])
        return self._replace(values=values, weight=_map(change, self.weight))


def _is_array(value: Any) -> bool:
    return not (value is None or type(value) is str or type(value) in NUMBER_TYPES)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Share):
        return value.map(change)
    if isinstance(value, Weights):
        return value._replace(array=change(value.array))
    return change(value) if _is_array(value) else value


def remote_call(walk: Walk, weight: LocatedWeight, step: int, comm: Ranks) -> RemoteCall:
    """Check all that can be checked without reading an array."""
    values = walk.values.copy()
    for at in walk.unchecked:
        values[at] = _remote_value(walk.leaves[at], values[at], weight, comm)
    return RemoteCall(tuple(walk.leaves), values, walk.unchecked, weight, step)


def _remote_value(leaf: Leaf, value: Any, weight: LocatedWeight, comm: Ranks) -> Any:
    if leaf.kind != NUMBER:
        return host_value(leaf, value, None)
    located = locate(repr(leaf.name), value, comm)
    if isinstance(located, Share) and located.pieces and _keeps_rows(leaf):
        _check_whole_rows(leaf, located)
    if leaf.rule.takes_weights:
        check_weight_fits(repr(leaf.name), located, weight)
    return located


def _keeps_rows(leaf: Leaf) -> bool:
    traits = [view.traits for view in leaf.keys.values()]
    return any(each.form is not Form.VALUES and each.keeps > 1 for each in traits)


def _check_whole_rows(leaf: Leaf, share: Share) -> None:
    if not all(map(share.covers, share.row_regions())):
        raise ValueError(
            f"{leaf.name!r} is sharded along a later axis, so no rank has whole rows to "
            "keep. Shard it along its first axis only."
        )


def fetch_now(call: Call | RemoteCall, rules: Rules) -> list[Call]:
    """Read the arrays of a call that has just been made, and raise if anything is wrong."""
    if isinstance(call, Call):
        return [call]
    return _host_calls(call.map(lambda array: as_array("An array", array)), rules)


def fetch_or_drop(calls: Sequence[Call | RemoteCall], rules: Rules) -> tuple[list[Call], Faults]:
    """Read the arrays of many calls, and drop those with a bad weight or a failed computation."""
    try:
        return _fetch(calls, rules), {}
    except Exception:
        fetched: list[Call] = []
        faults: Faults = {}
        for call in calls:
            try:
                fetched += _fetch([call], rules)
            except Exception as error:
                faults[", ".join(repr(leaf.name) for leaf in call.leaves)] = str(error)
        if not faults:  # No call is to blame, so it was a signal handler's error.
            raise
        return fetched, faults


def _fetch(calls: Sequence[Call | RemoteCall], rules: Rules) -> list[Call]:
    """The calls in order with their arrays on the host, after a few transfers for all of them."""
    host_arrays = _transfer([call for call in calls if isinstance(call, RemoteCall)])

    def on_host(array: Any) -> Any:
        if isinstance(array, StackedScalar):
            return host_arrays[id(array.stack)][array.at, ...]  # A 0-d array, not a scalar.
        return host_arrays.get(id(array), array)

    fetched = []
    for call in calls:
        if isinstance(call, RemoteCall):
            fetched += _host_calls(call.map(on_host), rules)
        else:
            fetched.append(call)
    return fetched


def _transfer(calls: Sequence[RemoteCall]) -> dict[int, Array]:
    """The values of each framework's array in `calls`, by the `id` of that array."""
    wanted: dict[Framework, dict[int, Any]] = {}
    for call in calls:
        for array in call.arrays():
            source = array.stack if isinstance(array, StackedScalar) else array
            if framework := framework_of(type(source)):
                wanted.setdefault(framework, {})[id(source)] = source
    host_arrays = {}
    for framework, sources in wanted.items():
        if any(call.is_held for call in calls):
            framework.wait(list(sources.values()))
        for identity, values in zip(sources, framework.read(list(sources.values()))):
            host_arrays[identity] = as_array("An array", values)
    return host_arrays


def _host_calls(call: RemoteCall, rules: Rules) -> list[Call]:
    """Finish checking a call whose arrays have been read."""
    weight = assemble_weight(call.weight)
    leaves = list(call.leaves)
    if weight == 0:  # It was unread during the walk, which would have skipped the strings.
        leaves = [rules.leaf(leaf.path, NONE) if leaf.kind == STRING else leaf for leaf in leaves]
    if not isinstance(weight, Share) and not any(isinstance(value, Share) for value in call.values):
        return [host_call(Walk(leaves, list(call.values), list(call.special)), weight, call.step)]
    # This rank's share of each leaf has a weight of its own, and so needs a call of its own.
    return [
        _call_of_one(leaf, value, weight, call.step) for leaf, value in zip(leaves, call.values)
    ]


def _call_of_one(leaf: Leaf, value: Any, weight: LocatedWeight, step: int) -> Call:
    if leaf.kind != NUMBER:
        return host_call(Walk([leaf], [value], [0]), None, step)
    if is_per_element(weight) and not leaf.rule.takes_weights:
        weight = None
    share = value if isinstance(value, Share) else as_share(np.asarray(value))
    array, own_weight = own_values(share, weight)
    return host_call(Walk([leaf], [array], [0]), own_weight, step)
