"""Settle: from the ledger of an interval to its results."""

import copy
from typing import Any, NamedTuple

from rlmetrics._base.arrays import as_python
from rlmetrics._base.checks import in_context
from rlmetrics._engine.rules import NONE
from rlmetrics._reduction.ledger import Ledger, merge
from rlmetrics._reduction.rules import Rules
from rlmetrics.trees import nest


class Settled(NamedTuple):
    results: dict[Any, Any]
    carried: Ledger  # What the next interval starts from.


def settle(rules: Rules, carried: Ledger, interval: Ledger) -> Settled:
    """The results of `interval` on top of what earlier intervals have `carried` over."""
    partials = interval.partials
    if carried.partials:
        partials = merge(rules, [carried, interval]).partials
    seconds = interval.longest_seconds()
    # The keys of this interval come first in the results, and last in what is carried over.
    results = dict.fromkeys(interval.partials)
    still_carried = {}
    for key, partial in partials.items():
        view = rules.view(key)
        try:
            if key.kind != NONE:
                results[key] = _detached(view.reducer._result_after(partial, seconds))
            if view.traits.carried:
                still_carried[key] = view.reducer._carried(partial)
        except Exception as error:
            raise in_context(repr(key.name), error) from error
    tree = nest((key.result_path, result) for key, result in results.items())
    return Settled(tree, Ledger(still_carried))


def _detached(result: Any) -> Any:
    """A user's reducer may return numpy scalars, or parts of a partial that is still in use."""
    if type(result) in (float, int):
        return result
    if isinstance(result, dict):
        return {key: _detached(value) for key, value in result.items()}
    return copy.deepcopy(as_python(result))
