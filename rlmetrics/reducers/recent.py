"""Reducers of the newest values.

Newer means a later interval, then a greater step. Among equal steps, the workers' values are
interleaved evenly: the third of a worker's four values sorts at 3/4. The worker that was merged
later wins a tie. Partials name the worker of each value, so that two of one worker follow each
other and those of two interleave.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from rlmetrics._base.arrays import Array, Shape, as_python, join, row_shape_of
from rlmetrics._base.checks import describe, whole_number
from rlmetrics.reducers.base import (
    EARLIER_INTERVAL,
    MERGED_BACK,
    NO_STEP,
    PAST,
    THIS_WORKER,
    Reducer,
    Traits,
    built_in,
)
from rlmetrics.reducers.basic import Mean, Sum

_MEAN = Mean()

# The columns of `_Recent.ages`.
_STEP = 0
_WORKER = 1
_NUMBER = 2


def check_inner(argument: str, reducer: object) -> None:
    """Check a reducer that another one applies."""
    if not isinstance(reducer, Reducer):
        raise TypeError(f"{argument} must be a reducer such as Mean(), got {describe(reducer)}.")
    if not reducer._traits.nests or (reducer._traits.carried and not isinstance(reducer, Sum)):
        raise ValueError(
            f"{argument} cannot be Window, Lifetime, Ema, Rate or PerWorker, got {reducer!r}. "
            "To reduce a value in two ways, give its rule a dict of reducers."
        )


class _Newest(NamedTuple):
    """The fields of the partial of `Last`, which is a plain tuple."""

    value: Any
    step: int
    worker: int
    number: int  # Among its worker's values, from 0.
    total: int  # How many that worker had.

    def age(self) -> tuple[int, float]:
        """Greater for a newer value."""
        return self.step, (self.number + 1) / self.total

    def followed_by(self, later: _Newest) -> _Newest:
        """The newest of two partials of one worker."""
        total = self.total + later.total
        if self.step > later.step:
            return self._replace(worker=later.worker, total=total)
        return later._replace(number=self.total + later.number, total=total)

    def at_step(self, step: int) -> _Newest:
        return self._replace(step=step)

    def with_worker(self, old: int, new: int) -> _Newest:
        return self._replace(worker=new) if self.worker == old else self

    def carried(self) -> _Newest:
        return _Newest(self.value, EARLIER_INTERVAL, PAST, number=0, total=1)


class _Recent(NamedTuple):
    """The fields of the partial of `Window`, which is a plain tuple."""

    values: Array  # Oldest first.
    weights: Array
    ages: Array  # For each value, a row of the step, worker and number that `_Newest` has.
    totals: dict[int, int]  # How many values each worker had, in the order of merging.

    def at_step(self, step: int) -> _Recent:
        ages = self.ages.copy()
        ages[:, _STEP] = step
        return self._replace(ages=ages)

    def with_worker(self, old: int, new: int) -> _Recent:
        if old not in self.totals:
            return self
        count_before = self.totals.get(new, 0)
        ages = self.ages.copy()
        is_old = ages[:, _WORKER] == old
        ages[is_old, _WORKER] = new
        ages[is_old, _NUMBER] += count_before
        totals = {}  # In the order of merging, `new` comes where `old` was.
        for worker, total in self.totals.items():
            if worker == old:
                totals[new] = count_before + total
            elif worker != new:
                totals[worker] = total
        return self._replace(ages=ages, totals=totals)

    def carried(self) -> _Recent:
        count = len(self.values)
        ages = _ages(EARLIER_INTERVAL, PAST, np.arange(count))
        return self._replace(ages=ages, totals={PAST: count} if count else {})


class _Ordered(Reducer):
    """A reducer whose partial knows the age of its values."""

    _named: type[_Newest | _Recent]

    def _changed(self, partial: Any, method: str, *arguments: int) -> Any:
        """Apply a method of `_named`, unless the partial is empty or is a subclass's own kind."""
        if not (isinstance(partial, tuple) and len(partial) == len(self._named._fields)):
            return partial
        return tuple(getattr(self._named(*partial), method)(*arguments))

    def _at_step(self, partial: Any, step: int) -> Any:
        return self._changed(partial, "at_step", step)

    def _with_worker(self, partial: Any, old: int, new: int) -> Any:
        return self._changed(partial, "with_worker", old, new)

    def _carried(self, partial: Any) -> Any:
        return self._changed(partial, "carried")


@built_in()
class Last(_Ordered):
    """The newest value of the interval, or NaN with none.

    A greater `step` in `add` is newer. Without steps, the ranks' values are interleaved evenly.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"lr": 0.2}, {"lr": 0.1}], rules={"lr": Last()})
    {'lr': 0.1}
    """

    _traits = Traits(labelled=True, picks=True)
    _named = _Newest

    def empty(self) -> Any:
        return None

    def partial(self, values: Array, weights: Array | None) -> Any:
        return as_python(values[-1]), NO_STEP, THIS_WORKER, len(values) - 1, len(values)

    def merge(self, left: Any, right: Any) -> Any:
        if left is None:
            return right
        if right is None:
            return left
        first = _Newest(*left)
        second = _Newest(*right)
        workers = first.worker, second.worker
        # What a worker merged back came before what it has added since.
        if workers == (THIS_WORKER, MERGED_BACK):
            return tuple(second.followed_by(first))
        if workers == (MERGED_BACK, THIS_WORKER) or first.worker == second.worker:
            return tuple(first.followed_by(second))
        return left if first.age() > second.age() else right

    def result(self, partial: Any) -> Any:
        return math.nan if partial is None else _Newest(*partial).value

    def _partial_at_steps(self, values: Array, weights: Array | None, steps: Array) -> Any:
        number = int(np.flatnonzero(steps == steps.max())[-1])
        return as_python(values[number]), int(steps[number]), THIS_WORKER, number, len(values)


@built_in("_size", "_of", "_form")  # Only pickles of earlier releases have the last.
class Window(_Ordered):
    """Another reducer over the newest values of all ranks together, across intervals.

    A greater `step` in `add` is newer. Without steps, the ranks' values are interleaved evenly.

    Args:
        size: How many values to keep, or how many rows for `Mean(axis=0)` and `Concat()`.
        of: What to make of them. It cannot be `Window`, `Lifetime`, `Ema`, `Rate` or `PerWorker`.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"r": [0, 0, 4]}, {"r": 8}], rules={"r": Window(2)})
    {'r': 6.0}
    """

    _named = _Recent

    def __init__(self, size: SupportsInt, of: Reducer = _MEAN) -> None:
        check_inner("of", of)
        self._size = whole_number("size", size, minimum=1)
        self._of = of

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size}, of={self._of!r})"

    @property
    def _traits(self) -> Traits:
        return Traits(self._of._traits.form, keeps=self._size, labelled=True, carried=True)

    def empty(self) -> Any:
        return np.empty(0), np.empty(0), np.empty((0, 3), np.int64), {}

    def partial(self, values: Array, weights: Array | None) -> Any:
        return self._partial_at_steps(values, weights, np.full(len(values), NO_STEP))

    def merge(self, left: Any, right: Any) -> Any:
        return self._merge_many([left, right])

    def result(self, partial: Any) -> Any:
        recent = _Recent(*partial)
        if recent.values.shape == (0,):
            return self._of.result(self._of.empty())
        return self._of.result(self._of.partial(recent.values.copy(), recent.weights.copy()))

    def _partial_at_steps(self, values: Array, weights: Array | None, steps: Array) -> Any:
        kept = steps.argsort(kind="stable")[-self._size :]
        kept_values = values[kept]
        kept_weights = np.ones(kept_values.shape) if weights is None else weights[kept]
        totals = {THIS_WORKER: len(values)} if len(values) else {}
        return kept_values, kept_weights, _ages(steps[kept], THIS_WORKER, kept), totals

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        all_values, all_weights, all_ages, all_totals = zip(*partials)
        ages, totals = _renumbered(all_ages, all_totals)
        kept = _oldest_first(ages, totals)[-self._size :]
        kept_ages = ages.take(kept, axis=0)
        if len(totals) > 1 and len(kept) < len(ages):  # Forget the workers that have no value left.
            remaining = set(kept_ages[:, _WORKER].tolist())
            totals = {worker: total for worker, total in totals.items() if worker in remaining}
        return join(all_values)[kept], join(all_weights)[kept], kept_ages, totals

    def _row_shape(self, partial: Any) -> Shape | None:
        return row_shape_of(_Recent(*partial).values)

    def _kept_count(self, partial: Any) -> int:
        return len(_Recent(*partial).values) if self._is_built_in() else 0


def _ages(steps: Array | int, worker: int, numbers: Array) -> Array:
    ages = np.empty((len(numbers), 3), np.int64)
    ages[:, _STEP] = steps
    ages[:, _WORKER] = worker
    ages[:, _NUMBER] = numbers
    return ages


def _renumbered(
    all_ages: Sequence[Array], all_totals: Sequence[dict[int, int]]
) -> tuple[Array, dict[int, int]]:
    """All ages and totals. A worker's numbers go on from where its earlier partials ended."""
    totals: dict[int, int] = {}
    parts = []
    for ages, own_totals in zip(all_ages, all_totals):
        for worker, total in own_totals.items():
            count_before = totals.pop(worker, 0)  # So that it moves to the end.
            totals[worker] = count_before + total
            if count_before:
                ages = ages.copy()
                ages[ages[:, _WORKER] == worker, _NUMBER] += count_before
        parts.append(ages)
    return np.concatenate(parts), totals


def _oldest_first(ages: Array, totals: dict[int, int]) -> Array:
    """The indices that sort values by age."""
    steps, workers, numbers = ages.T
    if len(totals) < 2:
        return np.lexsort((numbers, steps))
    if MERGED_BACK in totals and THIS_WORKER in totals:  # They are one worker's, in that order.
        numbers = np.where(workers == THIS_WORKER, numbers + totals[MERGED_BACK], numbers)
        together = totals[MERGED_BACK] + totals[THIS_WORKER]
        totals = totals | {MERGED_BACK: together, THIS_WORKER: together}
    # For each value, the place of its worker in the order of merging.
    in_order = np.array(list(totals))
    by_number = in_order.argsort()
    places = by_number[in_order.searchsorted(workers, sorter=by_number)]
    fractions = (numbers + 1) / np.array(list(totals.values()))[places]
    return np.lexsort((places, fractions, steps))  # The last key decides first.
