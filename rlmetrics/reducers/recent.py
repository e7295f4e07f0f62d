"""Reducers of the newest values.

Newer means a later interval, then a greater step, then a later place in the worker's own values:
value i of its n stands at (i + 1) / n. The worker that was merged later wins a tie. Partials name
the worker of each value, so that two of one worker follow each other and those of two interleave.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_python, join
from rlmetrics._base.checks import describe, whole_number
from rlmetrics.reducers.base import EARLIER_INTERVAL, NO_STEP, THIS_WORKER, Reducer
from rlmetrics.reducers.basic import Mean, Sum

_PAST = -1  # The worker of all values from earlier intervals.

Newest = tuple[Any, int, int, int, int] | None  # value, step, worker, i, n

# Values, their weights, a (step, worker, i) row for each, and each worker's n in merge order.
Recent = tuple[Array, Array, Array, dict[int, int]]
_STEP, _WORKER, _INDEX = range(3)


def check_inner(of: object) -> None:
    """Check the reducer that a `Window` or a `Lifetime` applies."""
    if not isinstance(of, Reducer):
        raise TypeError(f"of must be a reducer such as Mean(), got {describe(of)}.")
    if of._standing and not isinstance(of, Sum):
        raise ValueError(
            f"of cannot be Window, Lifetime, Ema or Rate, got {of!r}. "
            "To reduce a value in two ways, add it under two keys."
        )


class Last(Reducer):
    """The newest value of the interval.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"lr": 0.2}, {"lr": 0.1}], rules={"lr": Last()})
    {'lr': 0.1}
    """

    _ordered = True

    def empty(self) -> Newest:
        return None

    def partial(self, values: Array, weights: Array | None) -> Newest:
        return self._partial_at(values, weights, NO_STEP)

    def _partial_at(self, values: Any, weights: Array | None, steps: Array | int) -> Newest:
        index = len(values) - 1
        if not isinstance(steps, int):
            index -= int(steps[::-1].argmax())
            steps = int(steps[index])
        return as_python(values[index]), steps, THIS_WORKER, index, len(values)

    def merge(self, left: Newest, right: Newest) -> Newest:
        if left is None or right is None:
            return left or right
        if left[2] == right[2]:
            count = left[4] + right[4]
            left, right = (*left[:4], count), (*right[:3], left[4] + right[3], count)
        left_is_newer = (left[1], (left[3] + 1) / left[4]) > (right[1], (right[3] + 1) / right[4])
        return left if left_is_newer else right

    def result(self, partial: Newest) -> Any:
        return math.nan if partial is None else partial[0]

    def _signed(self, partial: Newest, worker: int) -> Newest:
        if partial is None or partial[2] != THIS_WORKER:
            return partial
        return partial[0], partial[1], worker, partial[3], partial[4]

    def _aged(self, partial: Newest) -> Newest:
        return partial and (partial[0], EARLIER_INTERVAL, _PAST, 0, 1)


class Window(Reducer):
    """`of` over the newest `size` values of all ranks together, across intervals.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"r": [0, 0, 4]}, {"r": 8}], rules={"r": Window(2)})
    {'r': 6.0}
    """

    _ordered = True
    _standing = True

    def __init__(self, size: int, of: Reducer = Mean()) -> None:  # noqa: B008 (it has no state)
        check_inner(of)
        self._size = whole_number("size", size, minimum=1)
        self._of = of
        self._form = of._form

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size}, of={self._of!r})"

    def empty(self) -> Recent:
        return np.empty(0), np.empty(0), np.empty((0, 3), np.int64), {}

    def partial(self, values: Array, weights: Array | None) -> Recent:
        return self._partial_at(values, weights, NO_STEP)

    def _partial_at(self, values: Array, weights: Array | None, steps: Array | int) -> Recent:
        if isinstance(steps, int):
            kept = np.arange(max(len(values) - self._size, 0), len(values))
        else:
            kept = steps.argsort(kind="stable")[-self._size :]
        marks = np.full((len(kept), 3), THIS_WORKER, np.int64)
        marks[:, _STEP] = steps if isinstance(steps, int) else steps[kept]
        marks[:, _INDEX] = kept
        counts = {THIS_WORKER: len(values)} if len(values) else {}
        values = values[kept]
        return values, np.ones(values.shape) if weights is None else weights[kept], marks, counts

    def merge(self, left: Recent, right: Recent) -> Recent:
        return self._merge_many([left, right])

    def _merge_many(self, partials: Sequence[Recent]) -> Recent:
        values, weights = join([p[0] for p in partials]), join([p[1] for p in partials])
        counts: dict[int, int] = {}
        marks = np.concatenate([_follow(p[2], p[3], counts) for p in partials])
        if len(counts) > 1:
            workers = np.array(list(counts))
            by_id = workers.argsort()
            turn = by_id[workers.searchsorted(marks[:, _WORKER], sorter=by_id)]
            place = (marks[:, _INDEX] + 1) / np.array(list(counts.values()))[turn]
            kept = np.lexsort((turn, place, marks[:, _STEP]))[-self._size :]
            survivors = set(workers[np.bincount(turn[kept]).nonzero()].tolist())
            counts = {worker: n for worker, n in counts.items() if worker in survivors}
        else:
            kept = np.lexsort((marks[:, _INDEX], marks[:, _STEP]))[-self._size :]
        return values[kept], weights[kept], marks[kept], counts

    def result(self, partial: Recent) -> Any:
        values, weights, _, _ = partial
        if values.shape == (0,):
            return self._of.result(self._of.empty())
        return self._of.result(self._of.partial(values.copy(), weights.copy()))

    def _signed(self, partial: Recent, worker: int) -> Recent:
        values, weights, marks, counts = partial
        if THIS_WORKER not in counts or worker == THIS_WORKER:
            return partial
        # The worker is there already if one of its own drains was merged back.
        drained = counts.get(worker, 0)
        own = marks[:, _WORKER] == THIS_WORKER
        marks = np.where(own[:, None], marks + np.array([0, worker - THIS_WORKER, drained]), marks)
        counts = {(worker if w == THIS_WORKER else w): n for w, n in counts.items() if w != worker}
        counts[worker] += drained
        signed = values, weights, marks, counts
        return self._merge_many([signed]) if drained else signed

    def _carried(self, partial: Recent) -> Recent:
        values, weights, _, _ = partial
        marks = np.full((len(values), 3), _PAST, np.int64)
        marks[:, _STEP], marks[:, _INDEX] = EARLIER_INTERVAL, np.arange(len(values))
        return values, weights, marks, {_PAST: len(values)} if len(values) else {}


def _follow(marks: Array, counts: dict[int, int], earlier: dict[int, int]) -> Array:
    """Number each worker's values on from its `earlier` ones, and add `counts` to those."""
    for worker, count in counts.items():
        before = earlier.pop(worker, 0)
        earlier[worker] = before + count
        if before:
            marks = marks.copy()
            marks[:, _INDEX] += before * (marks[:, _WORKER] == worker)
    return marks
