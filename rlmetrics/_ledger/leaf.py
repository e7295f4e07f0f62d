"""The plain path: from one leaf, its weight and its step to a partial."""

import math
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_array, as_floats, as_rows, present_blocks
from rlmetrics._base.checks import in_context, whole_number
from rlmetrics.reducers.base import NO_STEP, Form, Reducer, merge_all

Weight = float | Array | None

_LARGEST_STEP = 2**63 - 1


def check_weight(weight: Any) -> float | Array:
    """Return a float or a float64 array."""
    if (type(weight) is int or type(weight) is float) and 0 <= weight < 1e308:
        return float(weight)
    array = as_floats(as_array("weight", weight))
    valid = (array >= 0) & (array < math.inf)
    if not valid.all():
        raise ValueError(f"weight must be finite and not negative, got {array[~valid].flat[0]}.")
    return array if array.ndim else float(array)


def check_step(step: Any) -> int:
    number = step if type(step) is int else whole_number("step", step)
    if not NO_STEP < number <= _LARGEST_STEP:
        raise ValueError(f"step must fit in 64 bits, got {number}.")
    return number


def summarise(
    name: str, reducer: Reducer, array: Array, weight: Weight, step: int
) -> tuple[Any, int]:
    """Return the partial of `array`, and how many NaN it skipped."""
    form = reducer._form
    weights = None if weight is None or form is Form.RAW else _spread(name, weight, array)
    try:
        if form is Form.RAW:
            return reducer._partial_at(as_rows(array), None, step), 0
        if form is Form.ROWS and array.ndim > 1:
            rows, weights, nans = _present_rows(array, weights)
            return reducer._partial_at(rows, weights, step), nans
        partials, nans = [], 0
        for values, kept, skipped in present_blocks(array, weights):
            nans += skipped
            if not reducer._built_in:  # It may keep or change what it is given.
                values, kept = values.copy(), None if kept is None else kept.copy()
            if len(values):
                partials.append(reducer._partial_at(values, kept, step))
        return merge_all(reducer, partials) if partials else reducer.empty(), nans
    except Exception as error:
        raise in_context(repr(name), error) from error


def _spread(name: str, weight: float | Array, array: Array) -> Array:
    """Give each element of `array` its weight."""
    if isinstance(weight, float):
        return np.full(array.shape, weight / max(array.size, 1))
    if weight.ndim != array.ndim or any(w not in (1, n) for w, n in zip(weight.shape, array.shape)):
        raise ValueError(
            f"{name!r} has shape {array.shape} but weight has shape {weight.shape}. An array of "
            "weights must have as many dimensions as each leaf, and broadcast to it."
        )
    return np.broadcast_to(weight, array.shape)


def _present_rows(array: Array, weights: Array | None) -> tuple[Array, Array | None, int]:
    """Mark masked elements as NaN, and leave out the rows that have nothing else."""
    rows = as_floats(array)
    missing = np.isnan(rows)
    nans = int(np.count_nonzero(missing if weights is None else missing & (weights > 0)))
    if weights is not None:
        missing |= weights == 0
        rows = np.where(missing, np.nan, rows)
    kept = ~missing.all(axis=tuple(range(1, rows.ndim)))
    return rows[kept], None if weights is None else weights[kept], nans
