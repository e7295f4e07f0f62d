"""Accelerator: join a run of numbers, or of small arrays of one dtype, and fold it as one batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import (
    NUMBER_TYPES,
    WHOLE_TYPES,
    Array,
    floats_of,
    from_numbers,
    widen,
)
from rlmetrics._base.weights import Weight, Weights
from rlmetrics._engine.rules import NUMBER
from rlmetrics._reduction.batches import Folded
from rlmetrics._reduction.columns import Column

_NUMBERS = "numbers"
_SMALL = 2048  # An array with more elements is worth a batch of its own.


def runs_of(column: Column) -> Iterator[Column]:
    """Cut a column into runs, whose values can all be joined or else all cannot."""
    if NUMBER_TYPES.issuperset(map(type, column.values)):
        yield column
        return
    start = 0
    for _, run in itertools.groupby(map(_join_key, column.values, column.weights)):
        part = slice(start, start + len(list(run)))
        yield Column(column.leaf, column.values[part], column.weights[part], column.steps[part])
        start = part.stop


def _join_key(value: Any, weight: Weight) -> str | None:
    """Equal for values that can be joined, and None for one that cannot."""
    if type(value) in NUMBER_TYPES:
        return _NUMBERS
    if type(value) is np.ndarray and value.size <= _SMALL and not isinstance(weight, Weights):
        return str(value.dtype.str)
    return None


def fold_run(run: Column) -> Folded | None:
    """The partials of a run from `runs_of`, or None if its values must go one by one."""
    join_key = _join_key(run.values[0], run.weights[0])
    if join_key is None or run.leaf.kind != NUMBER or not run.leaf.rule.is_simple:
        return None
    return _fold_numbers(run) if join_key == _NUMBERS else _fold_arrays(run)


def _fold_numbers(run: Column) -> Folded:
    floats = floats_of(run.values)
    weights = _weight_of_each(run, [1] * len(floats))
    is_present, nans = _presence(floats, weights)
    # Only now can the types be told, since a skipped NaN does not turn integers into floats.
    numbers = list(itertools.compress(run.values, is_present.tolist()))
    if not numbers:
        return Folded({}, nans)
    steps = np.array(run.steps)[is_present]
    if weights is not None:
        weights = weights[is_present]
    partials = {}
    for key, view in run.leaf.keys.items():
        values = _exact(numbers, floats[is_present], view.traits.picks)
        partials[key] = view.reducer._partial_at_steps(values, weights, steps)
    return Folded(partials, nans)


def _exact(numbers: Sequence[Any], floats: Array, picks: bool) -> Array:
    """The numbers as integers if all are, else as `floats`. With `picks`, each int stays one."""
    types = set(map(type, numbers))
    if types <= WHOLE_TYPES:
        return widen(from_numbers(numbers))
    if picks and not types.isdisjoint(WHOLE_TYPES):
        return np.array([int(n) if type(n) in WHOLE_TYPES else float(n) for n in numbers], object)
    return floats


def _fold_arrays(run: Column) -> Folded:
    sizes = [array.size for array in run.values]
    values = widen(np.concatenate(run.values, axis=None))
    weights = _weight_of_each(run, sizes)
    steps = np.repeat(run.steps, sizes)
    is_present, nans = _presence(values, weights)
    if not is_present.any():
        return Folded({}, nans)
    if not is_present.all():
        values = values[is_present]
        steps = steps[is_present]
        if weights is not None:
            weights = weights[is_present]
    partials = {
        key: view.reducer._partial_at_steps(values, weights, steps)
        for key, view in run.leaf.keys.items()
    }
    return Folded(partials, nans)


def _weight_of_each(run: Column, sizes: Sequence[int]) -> Array | None:
    """The weight of each element, where the values of the run have these sizes."""
    if not run.has_weights():
        return None
    per_element = [
        weight / max(size, 1) if isinstance(weight, float) else 1.0
        for weight, size in zip(run.weights, sizes)
    ]
    return np.repeat(per_element, sizes)


def _presence(values: Array, weights: Array | None) -> tuple[Array, int]:
    """Which values count, and how many would have if they were not NaN."""
    is_present = values == values  # False for NaN. `np.isnan` refuses ints beyond 64 bits.
    if weights is None:
        return is_present, len(values) - int(np.count_nonzero(is_present))
    has_weight = weights > 0
    return is_present & has_weight, int(np.count_nonzero(has_weight & ~is_present))
