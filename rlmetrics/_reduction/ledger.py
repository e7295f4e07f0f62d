"""Merge: a ledger, and the one merge behind folds, ranks, drains, carried values and towers."""

import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rlmetrics._base.checks import in_context
from rlmetrics._engine.rules import Key
from rlmetrics._reduction import fast_merges
from rlmetrics._reduction.rules import Rules
from rlmetrics.reducers.base import Form, merge_all

K = TypeVar("K")
N = TypeVar("N", int, float)

MOST_FAULTS = 8
_MOST_WORKERS = 1024


class Ledger(NamedTuple):
    """The values of an interval, or those carried over from earlier ones. It never changes."""

    partials: Mapping[Key, Any] = {}  # In order of first appearance.
    nans: Mapping[str, int] = {}  # How many NaN were skipped, by name.
    seconds: Mapping[int, float] = {}  # How long the intervals of each merged worker lasted.
    faults: Mapping[str, str] = {}  # Why calls were dropped, by the names of their leaves.

    def longest_seconds(self) -> float:
        return max(self.seconds.values(), default=0.0)


def merge(rules: Rules, ledgers: Sequence[Ledger], wheres: Sequence[str] = ()) -> Ledger:
    """Merge ledgers in order. An error names the key, and any `wheres`, such as "on rank 2"."""
    filled = [ledger.partials for ledger in ledgers if ledger.partials]
    partials = dict(filled[0]) if filled else {}  # Keys that only the first has need no work.
    later = filled[1:]
    columns = fast_merges.by_key(later) or _by_key(later)
    for key, column in columns.items():
        if key in partials:
            column = [partials[key], *column]
        try:
            partials[key] = merge_all(rules.view(key).reducer, column)
        except Exception as error:
            _blame(rules, key, ledgers, wheres)
            raise in_context(repr(key.name), error) from error
    return Ledger(
        partials,
        nans=_added_up(ledger.nans for ledger in ledgers),
        seconds=_longest(_added_up(ledger.seconds for ledger in ledgers)),
        faults=_first_faults(ledgers),
    )


def _by_key(all_partials: Sequence[Mapping[Key, Any]]) -> Mapping[Key, Sequence[Any]]:
    columns: dict[Key, list[Any]] = {}
    for partials in all_partials:
        for key, partial in partials.items():
            columns.setdefault(key, []).append(partial)
    return columns


def _blame(rules: Rules, key: Key, ledgers: Sequence[Ledger], wheres: Sequence[str]) -> None:
    """Merge `key` again, one ledger at a time, to raise for the one that does not fit."""
    so_far: list[Any] = []
    for ledger, where in zip(ledgers, wheres):
        if key in ledger.partials:
            try:
                so_far = [merge_all(rules.view(key).reducer, [*so_far, ledger.partials[key]])]
            except Exception as error:
                raise in_context(f"{key.name!r} {where}", error) from error


def _added_up(all_amounts: Iterable[Mapping[K, N]]) -> dict[K, N]:
    totals: dict[K, N] = {}
    for amounts in all_amounts:
        for key, amount in amounts.items():
            totals[key] = totals.get(key, 0) + amount
    return totals


def _longest(seconds: dict[int, float]) -> dict[int, float]:
    """Forget the workers with the shortest times, since a pool may bring one with every task."""
    if len(seconds) <= 2 * _MOST_WORKERS:
        return seconds
    workers = heapq.nlargest(_MOST_WORKERS, seconds, key=seconds.__getitem__)
    return {worker: seconds[worker] for worker in workers}


def _first_faults(ledgers: Sequence[Ledger]) -> dict[str, str]:
    faults = {names: why for ledger in ledgers for names, why in ledger.faults.items()}
    return dict(itertools.islice(faults.items(), MOST_FAULTS))


def check_rows(rules: Rules, earlier: Ledger, later: Ledger) -> None:
    """Raise now if the rows in `later` have shapes that a merge with `earlier` would refuse."""
    rows = {
        key: earlier.partials[key]
        for key in later.partials
        if key in earlier.partials and rules.view(key).traits.form is not Form.VALUES
    }
    if rows:
        merge(rules, [Ledger(rows), Ledger({key: later.partials[key] for key in rows})])


def with_worker_renamed(rules: Rules, ledger: Ledger, olds: Sequence[int], new: int) -> Ledger:
    """The ledger with the values of the workers `olds`, in that order, as those of worker `new`."""
    partials = dict(ledger.partials)
    for key in ledger.partials:
        view = rules.view(key)
        if view.traits.ordered:
            for old in olds:
                partials[key] = view.reducer._with_worker(partials[key], old, new)
    return ledger._replace(partials=partials)
