"""Fold: from calls to a ledger."""

from collections.abc import Sequence
from typing import Any

from rlmetrics._base.checks import in_context
from rlmetrics._engine.rules import Key
from rlmetrics._reduction import fast_columns, fast_means, fast_runs
from rlmetrics._reduction.batches import Folded, fold_value
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.columns import Column, columns_of
from rlmetrics._reduction.ledger import Ledger
from rlmetrics.reducers.base import merge_all


def fold(calls: Sequence[Call]) -> Ledger:
    """The ledger of these calls alone, which shares no array with them."""
    partials: dict[Key, Any] = {}
    nans: dict[str, int] = {}
    for column in fast_columns.columns_of(calls) or columns_of(calls):
        try:
            folded = fast_means.fold_column(column) or _fold_column(column)
        except Exception as error:
            raise in_context(repr(column.leaf.name), error) from error
        partials.update(folded.partials)
        if folded.nans:
            nans[column.leaf.name] = folded.nans
    return Ledger(partials, nans)


def _fold_column(column: Column) -> Folded:
    parts = [part for run in fast_runs.runs_of(column) for part in _fold_run(run)]
    partials = {}
    for key, view in column.leaf.keys.items():
        found = [part.partials[key] for part in parts if key in part.partials]
        # A user's reducer starts from `empty()`, so that even its first call tries its `merge`.
        if not found or not view.reducer._is_built_in():
            found.insert(0, view.reducer.empty())
        partials[key] = merge_all(view.reducer, found)
    return Folded(partials, sum(part.nans for part in parts))


def _fold_run(run: Column) -> list[Folded]:
    if joined := fast_runs.fold_run(run):
        return [joined]
    calls = zip(run.values, run.weights, run.steps)
    return [fold_value(run.leaf, value, weight, step) for value, weight, step in calls]
