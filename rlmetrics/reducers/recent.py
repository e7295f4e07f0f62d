"""Reducers of the newest values.

Newer means a later interval, then a greater step. Among equal steps, the workers' values are
interleaved evenly: a value's place is the share of its worker's values that came up to and with it.
The worker that was merged later wins a tie. Partials name the worker of each value, so that two of
one worker follow each other and those of two interleave.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from rlmetrics._base.arrays import Array, as_python, join
from rlmetrics._base.checks import describe, whole_number
from rlmetrics._base.records import record
from rlmetrics.reducers.base import (
    EARLIER_INTERVAL,
    NO_STEP,
    PAST,
    RETURNED,
    THIS_WORKER,
    Reducer,
    Traits,
    built_in,
)
from rlmetrics.reducers.basic import Mean, Sum


@record
class Newest(NamedTuple):
    value: Any
    step: int
    worker: int
    number: int  # Among its worker's values, from 0.
    total: int  # How many that worker had.


@record
class Recent(NamedTuple):
    values: Array  # Oldest first.
    weights: Array
    marks: Array  # For each value, the step, worker and number that `Newest` has.
    totals: dict[int, int]  # For each worker, in the order of merging.

    def __reduce__(self) -> tuple[Any, ...]:
        """Bytes unpickle faster than arrays, and keys that are added together share their marks."""
        if self.values.ndim > 1 or self.values.dtype.kind == "O" or self.values.nbytes > 1 << 16:
            return tuple, (tuple(self),)
        shared = _once(self.weights.astype(np.float64).tobytes() + self.marks.tobytes())
        return _unpack, (self.values.dtype.str, self.values.tobytes(), shared, self.totals)


@functools.lru_cache(maxsize=4)
def _once(data: bytes) -> bytes:
    """One object for equal bytes, which a pickle then holds once."""
    return data


@functools.lru_cache(maxsize=4)
def _weights_and_marks(shared: bytes) -> tuple[Array, Array]:
    count = len(shared) // 32
    return np.frombuffer(shared, count=count), np.ndarray((count, 3), np.int64, shared, 8 * count)


def _unpack(dtype: str, values: bytes, shared: bytes, totals: dict[int, int]) -> tuple[Any, ...]:
    return np.frombuffer(values, dtype), *_weights_and_marks(shared), totals


_STEP, _WORKER, _NUMBER = range(3)


def check_inner(of: object) -> None:
    """Check the reducer that a `Window` or a `Lifetime` applies."""
    if not isinstance(of, Reducer):
        raise TypeError(f"of must be a reducer such as Mean(), got {describe(of)}.")
    if of._traits.standing and not isinstance(of, Sum):
        raise ValueError(
            f"of cannot be Window, Lifetime, Ema or Rate, got {of!r}. "
            "To reduce a value in two ways, give its rule a dict of reducers."
        )


def _fits(kind: Any, partial: Any) -> bool:
    """A subclass that overrides all four methods may have partials of its own, with no labels."""
    return isinstance(partial, tuple) and len(partial) == len(kind._fields)


@built_in()
class Last(Reducer):
    """The newest value of the interval.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"lr": 0.2}, {"lr": 0.1}], rules={"lr": Last()})
    {'lr': 0.1}
    """

    _traits = Traits(ordered=True, picks=True)

    def empty(self) -> Any:
        return None

    def partial(self, values: Array, weights: Array | None) -> Any:
        return Newest(as_python(values[-1]), NO_STEP, THIS_WORKER, len(values) - 1, len(values))

    def merge(self, left: Any, right: Any) -> Any:
        if left is None or right is None:
            return left or right
        left, right = Newest(*left), Newest(*right)
        if (left.worker, right.worker) == (THIS_WORKER, RETURNED):
            left, right = right, left
        if left.worker == right.worker or (left.worker, right.worker) == (RETURNED, THIS_WORKER):
            total = left.total + right.total
            if left.step > right.step:
                return Newest(left.value, left.step, right.worker, left.number, total)
            return Newest(right.value, right.step, right.worker, left.total + right.number, total)
        left_age, right_age = (
            (side.step, (side.number + 1) / side.total) for side in (left, right)
        )
        return left if left_age > right_age else right

    def result(self, partial: Any) -> Any:
        return math.nan if partial is None else Newest(*partial).value

    def _partial_at(self, values: Array, weights: Array | None, steps: Array) -> Newest:
        number = len(values) - 1 - int(steps[::-1].argmax())
        return Newest(
            as_python(values[number]), int(steps[number]), THIS_WORKER, number, len(values)
        )

    def _stamped(self, partial: Any, step: int) -> Any:
        return Newest(*partial)._replace(step=step) if _fits(Newest, partial) else partial

    def _renamed(self, partial: Any, old: int, new: int) -> Any:
        if _fits(Newest, partial) and Newest(*partial).worker == old:
            return Newest(*partial)._replace(worker=new)
        return partial

    def _carried(self, partial: Any) -> Any:
        if _fits(Newest, partial):
            return Newest(Newest(*partial).value, EARLIER_INTERVAL, PAST, 0, 1)
        return partial


@built_in("_size", "_of", "_form")
class Window(Reducer):
    """`of` over the newest `size` values of all ranks together, across intervals.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"r": [0, 0, 4]}, {"r": 8}], rules={"r": Window(2)})
    {'r': 6.0}
    """

    def __init__(self, size: SupportsInt, of: Reducer = Mean()) -> None:  # noqa: B008 (it has no state)
        check_inner(of)
        self._size = whole_number("size", size, minimum=1)
        self._of = of

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size}, of={self._of!r})"

    @property
    def _traits(self) -> Traits:
        return Traits(self._of._traits.form, self._size, ordered=True, standing=True)

    def empty(self) -> Any:
        return Recent(np.empty(0), np.empty(0), np.empty((0, 3), np.int64), {})

    def partial(self, values: Array, weights: Array | None) -> Any:
        kept = np.arange(max(len(values) - self._size, 0), len(values))
        return _recent(values, weights, kept, NO_STEP)

    def merge(self, left: Any, right: Any) -> Any:
        return self._merge_many([left, right])

    def result(self, partial: Any) -> Any:
        values, weights, _, _ = partial
        if values.shape == (0,):
            return self._of.result(self._of.empty())
        return self._of.result(self._of.partial(values.copy(), weights.copy()))

    def _partial_at(self, values: Array, weights: Array | None, steps: Array) -> Recent:
        kept = steps.argsort(kind="stable")[-self._size :]
        return _recent(values, weights, kept, steps[kept])

    def _merge_many(self, partials: Sequence[Any]) -> Recent:
        values, weights, all_marks, all_totals = zip(*partials)
        totals: dict[int, int] = {}
        marks = np.concatenate([*map(_follow, all_marks, all_totals, itertools.repeat(totals))])
        kept, totals = _newest(marks, totals, self._size)
        return Recent(
            join(values)[kept], join(weights)[kept], marks.take(kept, 0, mode="clip"), totals
        )

    def _stamped(self, partial: Any, step: int) -> Any:
        if not _fits(Recent, partial):
            return partial
        marks = Recent(*partial).marks.copy()
        marks[:, _STEP] = step
        return Recent(*partial)._replace(marks=marks)

    def _renamed(self, partial: Any, old: int, new: int) -> Any:
        if not (_fits(Recent, partial) and old in Recent(*partial).totals):
            return partial
        values, weights, marks, totals = partial
        before = totals.get(new, 0)
        marks = marks + np.outer(marks[:, _WORKER] == old, [0, new - old, before])
        totals = {(new if w == old else w): total for w, total in totals.items() if w != new}
        totals[new] += before
        return Recent(values, weights, marks, totals)

    def _carried(self, partial: Any) -> Any:
        if not _fits(Recent, partial):
            return partial
        values, weights, _, _ = partial
        count = len(values)
        return Recent(values, weights, _past_marks(count), {PAST: count} if count else {})


@functools.lru_cache(maxsize=2)
def _past_marks(count: int) -> Array:
    return _marks(EARLIER_INTERVAL, PAST, np.arange(count))


def _marks(steps: Array | int, worker: int, numbers: Array) -> Array:
    marks = np.empty((len(numbers), 3), np.int64)
    marks[:, _STEP], marks[:, _WORKER], marks[:, _NUMBER] = steps, worker, numbers
    return marks


def _recent(values: Array, weights: Array | None, kept: Array, steps: Array | int) -> Recent:
    totals = {THIS_WORKER: len(values)} if len(values) else {}
    values = values[kept]
    weights = np.ones(values.shape) if weights is None else weights[kept]
    return Recent(values, weights, _marks(steps, THIS_WORKER, kept), totals)


def _follow(marks: Array, totals: dict[int, int], earlier: dict[int, int]) -> Array:
    """Number each worker's values on from its `earlier` ones, and add `totals` to those."""
    for worker, total in totals.items():
        before = earlier.pop(worker, 0)
        earlier[worker] = before + total
        if before:
            marks = marks.copy()
            marks[:, _NUMBER] += before * (marks[:, _WORKER] == worker)
    return marks


def _newest(marks: Array, totals: dict[int, int], size: int) -> tuple[Array, dict[int, int]]:
    """Where the newest `size` marks are, oldest first, and the totals of their workers."""
    steps, workers, numbers = marks.T
    if len(totals) < 2:
        return np.lexsort((numbers, steps))[-size:], totals
    ids, counts = np.array(list(totals)), np.array(list(totals.values()))
    if RETURNED in totals and THIS_WORKER in totals:  # They are one worker's, in that order.
        numbers = numbers + totals[RETURNED] * (workers == THIS_WORKER)
        counts[(ids == RETURNED) | (ids == THIS_WORKER)] = totals[RETURNED] + totals[THIS_WORKER]
    # Each run of one worker's values looks up its turn once.
    starts, by_id = np.flatnonzero(np.append(True, workers[1:] != workers[:-1])), ids.argsort()
    turns = by_id[ids[by_id].searchsorted(workers[starts])]
    lengths = np.diff(starts, append=len(marks))
    keys = [(numbers + 1) / counts[turns].repeat(lengths)]
    # The sort is stable, and each key costs a pass, so leave out those that would decide nothing.
    if (turns[1:] < turns[:-1]).any():
        keys.insert(0, turns.repeat(lengths))
    if (steps != steps[0]).any():
        keys.append(steps)
    kept = np.lexsort(keys)[-size:]
    survivors = totals if len(kept) == len(marks) else set(workers[kept].tolist())
    return kept, {worker: total for worker, total in totals.items() if worker in survivors}
