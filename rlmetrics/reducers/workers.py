"""The reducer that tells workers apart."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

from rlmetrics._base.adapter import grouped
from rlmetrics._base.arrays import Array, from_numbers, widen
from rlmetrics._base.checks import describe
from rlmetrics.reducers.base import (
    FIRST_ACTOR,
    THIS_WORKER,
    Form,
    Reducer,
    Traits,
    built_in,
    merge_all,
)
from rlmetrics.reducers.basic import Mean, Sum
from rlmetrics.reducers.recent import check_inner

_SUM = Sum()
_MEAN = Mean()

ByWorker = dict[int, Any]  # For each worker's number, a partial of `of`.


@built_in("_of", "_across")
class PerWorker(Reducer):
    """One number for each worker, and then another reducer across the workers that had values.

    The defaults give time by phase: the seconds that a rank spent, on average. A worker is a rank,
    or a `Metrics` whose drain was merged in. Ranks come first, and then those by their arrival.

    Args:
        of: What each worker makes of its values. It must give one number.
        across: What to make of those numbers, such as `Max()` for the slowest worker or `Concat()`
            for all of them. Neither can be `Window`, `Lifetime`, `Ema`, `Rate` or `PerWorker`.

    >>> from rlmetrics import Max, reduce_towers
    >>> from rlmetrics.testing import run_ranks
    >>> seconds = [[1, 1, 1, 1], [2, 2, 2, 2]]
    >>> rules = {"update": {"mean": PerWorker(), "slowest": PerWorker(across=Max())}}
    >>> def rank(comm):
    ...     return reduce_towers([{"update": seconds[comm.rank]}], rules=rules, comm=comm)
    >>> run_ranks(rank, 2)[0]
    {'update': {'mean': 6.0, 'slowest': 8}}
    """

    def __init__(self, of: Reducer = _SUM, across: Reducer = _MEAN) -> None:
        check_inner("of", of)
        check_inner("across", across)
        if of._traits.form is not Form.VALUES or isinstance(of.result(of.empty()), dict):
            raise ValueError(f"of must give one number for a worker, got {of!r}.")
        self._of = of
        self._across = across

    def __repr__(self) -> str:
        return f"{type(self).__name__}(of={self._of!r}, across={self._across!r})"

    @property
    def _traits(self) -> Traits:
        return Traits(labelled=True, picks=self._of._traits.picks, nests=False)

    def empty(self) -> ByWorker:
        return {}

    def partial(self, values: Array, weights: Array | None) -> ByWorker:
        return {THIS_WORKER: self._of.partial(values, weights)}

    def merge(self, left: ByWorker, right: ByWorker) -> ByWorker:
        return self._merge_many([left, right])

    def result(self, partial: ByWorker) -> Any:
        # Actors all sort alike, and so keep the order in which they came.
        workers = sorted(partial, key=lambda worker: min(worker, FIRST_ACTOR))
        numbers = [self._of.result(partial[worker]) for worker in workers]
        if not all(isinstance(number, Real) for number in numbers):
            raise ValueError(f"of must give one number for a worker, got {describe(numbers)}.")
        if self._across._traits.form is not Form.RAW:
            numbers = [number for number in numbers if number == number]  # No NaN.
        if not numbers:
            return self._across.result(self._across.empty())
        return self._across.result(self._across.partial(widen(from_numbers(numbers)), None))

    def _is_built_in(self) -> bool:
        return super()._is_built_in() and self._of._is_built_in()

    def _partial_at_steps(self, values: Array, weights: Array | None, steps: Array) -> ByWorker:
        return {THIS_WORKER: self._of._partial_at_steps(values, weights, steps)}

    def _merge_many(self, partials: Sequence[ByWorker]) -> ByWorker:
        items = [item for partial in partials for item in partial.items()]
        return {
            worker: merge_all(self._of, [inner for _, inner in own])
            for worker, own in grouped(items, lambda item: item[0]).items()
        }

    def _at_step(self, partial: ByWorker, step: int) -> ByWorker:
        return {worker: self._of._at_step(inner, step) for worker, inner in partial.items()}

    def _with_worker(self, partial: ByWorker, old: int, new: int) -> ByWorker:
        if old not in partial:
            return partial
        others = {worker: inner for worker, inner in partial.items() if worker != old}
        return self._merge_many([others, {new: partial[old]}])
