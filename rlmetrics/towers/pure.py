"""Reduce the results of several towers in one call."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlmetrics._base.arrays import Values
from rlmetrics._base.checks import as_list, in_context
from rlmetrics._engine.rules import Names
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.folding import fold
from rlmetrics._reduction.ledger import Ledger, merge
from rlmetrics._reduction.nested_rules import advice_on_rules
from rlmetrics._reduction.partial import Partial, pack, pool
from rlmetrics._reduction.reading import Reader
from rlmetrics._reduction.remote import RemoteCall, fetch_now, fetch_or_drop
from rlmetrics._reduction.results import settle
from rlmetrics._reduction.rules import Rule, Rules
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.reducers.base import NO_STEP
from rlmetrics.reducers.concat import Concat
from rlmetrics.trees import Tree

_TOWER_DEFAULTS = {"td_error": Concat()}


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
            rules, which are case-sensitive: `td_error` is concatenated at any depth; `min`,
            `min_*` and `*_min` take the minimum, and likewise for `max`; the rest take the mean.
            So SAC's `min_qf_pi`, which is no extreme, needs a rule of `Mean()`.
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
        calls = _read_towers(checked_rules(), towers, weights, comm)
        ledger = _fold_towers(checked_rules(), calls)
        worker = comm.rank + 1  # A worker's number is positive.
        return pack(checked_rules(), ledger, worker, seconds=0.0)

    ranks = exchange(comm, "reduce_towers", prepare)
    total = pool(checked_rules(), Ledger(), ranks)
    for advice in advice_on_rules(checked_rules(), total.partials).values():
        warnings.warn(advice, stacklevel=2)
    return settle(checked_rules(), Ledger(), total).results


def _read_towers(
    rules: Rules,
    towers: Iterable[Tree],
    weights: Iterable[Values | None] | None,
    comm: Communicator,
) -> list[Call | RemoteCall]:
    towers = as_list("towers", towers)
    weights = [None] * len(towers) if weights is None else as_list("weights", weights)
    if len(weights) != len(towers):
        raise ValueError(
            f"weights must have one for each of {len(towers)} towers, got {len(weights)}."
        )
    reader = Reader(rules, comm)
    names = Names()
    calls = []
    for index, (tower, weight) in enumerate(zip(towers, weights)):
        claim = functools.partial(names.claim, where=f"in tower {index}")
        try:
            calls.append(reader.read(tower, weight, NO_STEP, claim))
        except (TypeError, ValueError) as error:
            raise in_context(f"Tower {index}", error) from error
    return calls


def _fold_towers(rules: Rules, calls: Sequence[Call | RemoteCall]) -> Ledger:
    fetched, faults = fetch_or_drop(calls, rules)
    if faults:
        names, why = next(iter(faults.items()))
        raise ValueError(f"The tower with {names}: {why}")
    try:
        return fold(fetched)
    except (TypeError, ValueError):
        _blame(rules, calls)
        raise


def _blame(rules: Rules, calls: Sequence[Call | RemoteCall]) -> None:
    """Fold again, one tower at a time, to raise for the one that does not fit."""
    ledger = Ledger()
    for index, call in enumerate(calls):
        try:
            ledger = merge(rules, [ledger, fold(fetch_now(call, rules))])
        except (TypeError, ValueError) as error:
            raise in_context(f"Tower {index}", error) from error
