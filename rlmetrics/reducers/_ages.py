"""The partials of `Last` and `Window`, which know how old each of their values is.

Newer means a later interval, then a greater step. Among equal steps, the workers' values are
interleaved evenly: the third of a worker's four values sorts at 3/4. The worker that was merged
later wins a tie. Partials name the worker of each value, so that two of one worker follow each
other and those of two interleave.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, join
from rlmetrics._base.plain_tuples import stored_plain
from rlmetrics.reducers.base import EARLIER_INTERVAL, MERGED_BACK, PAST, THIS_WORKER

# The columns of `Recent.ages`.
_STEP = 0
_WORKER = 1
_NUMBER = 2

_MOST_PACKED_BYTES = 1 << 16


@stored_plain
class Newest(NamedTuple):
    """The partial of `Last`."""

    value: Any
    step: int
    worker: int
    number: int  # Among its worker's values, from 0.
    total: int  # How many that worker had.

    @classmethod
    def of(cls, value: Any, step: int) -> "Newest":
        return cls(value, step, THIS_WORKER, number=0, total=1)

    def at_step(self, step: int) -> "Newest":
        return self._replace(step=step)

    def with_worker(self, old: int, new: int) -> "Newest":
        return self._replace(worker=new) if self.worker == old else self

    def carried(self) -> "Newest":
        return Newest(self.value, EARLIER_INTERVAL, PAST, number=0, total=1)


def merge_newest(left: Newest, right: Newest) -> Newest:
    # What a worker merged back came before what it has added since.
    if (left.worker, right.worker) == (THIS_WORKER, MERGED_BACK):
        return _newest_of_one_worker(right, left)
    if (left.worker, right.worker) == (MERGED_BACK, THIS_WORKER) or left.worker == right.worker:
        return _newest_of_one_worker(left, right)
    return left if _newness(left) > _newness(right) else right


def _newest_of_one_worker(earlier: Newest, later: Newest) -> Newest:
    total = earlier.total + later.total
    if earlier.step > later.step:
        return Newest(earlier.value, earlier.step, later.worker, earlier.number, total)
    return Newest(later.value, later.step, later.worker, earlier.total + later.number, total)


def _newness(newest: Newest) -> tuple[int, float]:
    return newest.step, (newest.number + 1) / newest.total


@stored_plain
class Recent(NamedTuple):
    """The partial of `Window`."""

    values: Array  # Oldest first.
    weights: Array
    ages: Array  # For each value, a row of the step, worker and number that `Newest` has.
    totals: dict[int, int]  # How many values each worker had, in the order of merging.

    @classmethod
    def of(cls, values: Array, weights: Array | None, kept: Array, steps: Array | int) -> "Recent":
        """This worker's values at the indices `kept`, which have these `steps`."""
        totals = {THIS_WORKER: len(values)} if len(values) else {}
        kept_values = values[kept]
        kept_weights = np.ones(kept_values.shape) if weights is None else weights[kept]
        return cls(kept_values, kept_weights, _ages(steps, THIS_WORKER, kept), totals)

    def at_step(self, step: int) -> "Recent":
        ages = self.ages.copy()
        ages[:, _STEP] = step
        return self._replace(ages=ages)

    def with_worker(self, old: int, new: int) -> "Recent":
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
        return Recent(self.values, self.weights, ages, totals)

    def carried(self) -> "Recent":
        count = len(self.values)
        totals = {PAST: count} if count else {}
        return Recent(self.values, self.weights, _past_ages(count), totals)

    def __reduce__(self) -> tuple[Any, ...]:
        """Bytes unpickle faster than arrays, and keys that are added together share their ages."""
        values = self.values
        if values.ndim > 1 or values.dtype.kind == "O" or values.nbytes > _MOST_PACKED_BYTES:
            return tuple, (tuple(self),)
        weights_and_ages = self.weights.astype(np.float64).tobytes() + self.ages.tobytes()
        shared = _interned(weights_and_ages)
        return _unpickle, (values.dtype.str, values.tobytes(), shared, self.totals)


@functools.lru_cache(maxsize=4)
def _interned(data: bytes) -> bytes:
    """One object for equal bytes, which a pickle then holds once."""
    return data


def _unpickle(dtype: str, values: bytes, shared: bytes, totals: dict[int, int]) -> Recent:
    weights, ages = _weights_and_ages(shared)
    return Recent(np.frombuffer(values, dtype), weights, ages, totals)


@functools.lru_cache(maxsize=4)
def _weights_and_ages(shared: bytes) -> tuple[Array, Array]:
    count = len(shared) // 32  # A value has one float64 and three int64.
    weights = np.frombuffer(shared, np.float64, count)
    ages = np.frombuffer(shared, np.int64, offset=weights.nbytes)
    return weights, ages.reshape(count, 3)


@functools.lru_cache(maxsize=2)
def _past_ages(count: int) -> Array:
    return _ages(EARLIER_INTERVAL, PAST, np.arange(count))


def _ages(steps: Array | int, worker: int, numbers: Array) -> Array:
    ages = np.empty((len(numbers), 3), np.int64)
    ages[:, _STEP] = steps
    ages[:, _WORKER] = worker
    ages[:, _NUMBER] = numbers
    return ages


def merge_recent(partials: Sequence[Any], size: int) -> Recent:
    """The newest `size` values of these partials, which may be plain tuples."""
    all_values, all_weights, all_ages, all_totals = zip(*partials)
    ages, totals = _renumbered(all_ages, all_totals)
    kept = _oldest_first(ages, totals)[-size:]
    kept_ages = ages.take(kept, axis=0)
    if len(totals) > 1 and len(kept) < len(ages):  # Forget the workers that have no value left.
        remaining = set(kept_ages[:, _WORKER].tolist())
        totals = {worker: total for worker, total in totals.items() if worker in remaining}
    return Recent(join(all_values)[kept], join(all_weights)[kept], kept_ages, totals)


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
    merge_indices = _merge_indices(workers, list(totals))
    fractions = (numbers + 1) / np.array(list(totals.values()))[merge_indices]
    # The last key decides first. Each costs a pass, and the sort is stable, so leave out a key
    # that would change nothing.
    keys = [fractions]
    if (merge_indices[1:] < merge_indices[:-1]).any():
        keys.insert(0, merge_indices)
    if (steps != steps[0]).any():
        keys.append(steps)
    return np.lexsort(keys)


def _merge_indices(workers: Array, merge_order: list[int]) -> Array:
    """For each value, its worker's index in `merge_order`. A run of one worker looks it up once."""
    starts = np.flatnonzero(np.append(True, workers[1:] != workers[:-1]))
    known = np.array(merge_order)
    by_number = known.argsort()
    index_of_run = by_number[known.searchsorted(workers[starts], sorter=by_number)]
    return index_of_run.repeat(np.diff(starts, append=len(workers)))
