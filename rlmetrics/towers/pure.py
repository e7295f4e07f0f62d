"""Reduce the results of several towers in one call."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from rlmetrics._base.arrays import Values, uncompiled
from rlmetrics._base.checks import as_list, in_context
from rlmetrics._engine.collector import Collector
from rlmetrics._engine.ledger import Ledger, Partial, pack, pool, settle
from rlmetrics._engine.rules import Rule, Rules
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.reducers.base import FIRST_RANK, NO_STEP
from rlmetrics.reducers.concat import Concat
from rlmetrics.trees import Tree

_TOWER_DEFAULTS = {"td_error": Concat()}


@uncompiled
def reduce_towers(
    towers: Iterable[Tree],
    *,
    weights: Iterable[Values | None] | None = None,
    rules: Mapping[str, Rule] | None = None,
    comm: Communicator | None = None,
) -> dict[Any, Any]:
    """Return one result from those of all ranks' towers. Collective: one allgather.

    It is what `Metrics` gives after one `add` for each tower, so each element of a list or an
    array is one value. NaN is skipped, and unlike in `Metrics` nothing reports that.

    Args:
        towers: Nested dicts of numbers, strings and arrays. Their keys may differ.
        weights: For each tower, how many samples it stands for, or an array with a weight for
            each element.
        rules: Reducers by pattern, such as `{"perf/tokens": Sum()}`. They come before the default
            rules: `td_error` is concatenated at any depth, a key whose first or last word is min or
            max takes the extreme, and the rest take the mean. So SAC's `min_qf_pi`, which is no
            extreme, needs a rule of `Mean()`.
        comm: The ranks to pool over. None means this process alone.

    Returns:
        The same nested dict on every rank.

    >>> reduce_towers([{"loss": 1, "td_error": [1, 2]}, {"loss": 3, "td_error": [3]}])
    {'loss': 2.0, 'td_error': array([1, 2, 3])}
    """
    comm = resolve(comm)

    @functools.cache
    def checked_rules() -> Rules:
        """First called inside the collective, so that bad rules fail every rank."""
        return Rules(rules, _TOWER_DEFAULTS)

    def prepare() -> Partial:
        ledgers = _collected(checked_rules(), towers, weights, comm)
        return pack(checked_rules(), ledgers, FIRST_RANK + comm.rank, seconds=0.0)

    ranks = exchange(comm, "reduce_towers", prepare)
    results, _ = settle(checked_rules(), Ledger(), pool(checked_rules(), Ledger(), ranks))
    return results


def _collected(
    rules: Rules,
    towers: Iterable[Tree],
    weights: Iterable[Values | None] | None,
    comm: Communicator,
) -> list[Ledger]:
    towers = as_list("towers", towers)
    weights = [None] * len(towers) if weights is None else as_list("weights", weights)
    if len(weights) != len(towers):
        raise ValueError(
            f"weights must have one for each of {len(towers)} towers, got {len(weights)}."
        )
    collector = Collector(rules, comm)
    collector.outlives_calls = False
    for index, (tower, weight) in enumerate(zip(towers, weights)):
        try:
            collector.add(tower, weight, NO_STEP, f"in tower {index}")
        except (TypeError, ValueError) as error:
            raise in_context(f"Tower {index}", error) from error
    ledgers = collector.fold()
    for names, why in collector.ledger.faults.items():
        raise ValueError(f"The tower with {names}: {why}")
    return ledgers
