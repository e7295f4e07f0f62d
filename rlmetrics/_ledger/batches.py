"""The plain path: from one leaf, its weight and its step to a partial."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import BLOCK, Array, as_array, as_floats, as_rows, present_blocks
from rlmetrics._base.checks import in_context, whole_number
from rlmetrics.reducers.base import NO_STEP, Form, Reducer, merge_all

Weight = float | Array | None

PLAIN = int, float
_LARGEST_STEP = 2**63 - 1


def check_weight(weight: Any) -> float | Array:
    """Return a float or a float64 array."""
    if type(weight) in PLAIN and 0 <= weight < 1e308:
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
) -> tuple[Any, int, bool]:
    """Return the partial of `array`, how many NaN it skipped, and whether it took anything."""
    (form, keeps, *_), weights = reducer._traits, None
    if weight is not None and form is not Form.RAW:
        weights = _spread(name, weight, array)
    batches: Iterable[tuple[Array, Array | None, int]]
    if form is Form.RAW:
        batches = [(as_rows(array), None, 0)]
    elif form is Form.ROWS and array.ndim > 1:
        rows = max(BLOCK // max(math.prod(array.shape[1:]), 1), 1)
        cuts = (slice(start, start + rows) for start in range(0, max(len(array), 1), rows))
        batches = (
            _present_rows(array[at], None if weights is None else weights[at]) for at in cuts
        )
    else:
        batches = present_blocks(array, weights)
    partials, nans, waiting = [], 0, 0
    try:
        for values, kept, skipped in batches:
            nans += skipped
            if not reducer._is_built_in():  # It may keep or change what it is given.
                values, kept = values.copy(), None if kept is None else kept.copy()
            if values.shape != (0,) or form is Form.RAW:
                partials.append(reducer.partial(values, kept))
            waiting += len(values)
            if waiting > keeps and partials[1:]:  # Merged no sooner, the work stays linear.
                partials, waiting = [merge_all(reducer, partials)], 0
        partial = merge_all(reducer, partials) if partials else reducer.empty()
        return partial if step == NO_STEP else reducer._stamped(partial, step), nans, bool(partials)
    except Exception as error:
        raise in_context(repr(name), error) from error


def _spread(name: str, weight: float | Array, array: Array) -> Array:
    """Give each element of `array` its weight, and copy no more than a block to do so."""
    if isinstance(weight, float):
        each = weight / max(array.size, 1)
        return (
            np.full(array.shape, each)
            if array.size <= BLOCK
            else np.broadcast_to(each, array.shape)
        )
    check_spread(name, weight.shape, array.shape)
    return weight if weight.shape == array.shape else np.broadcast_to(weight, array.shape)


def check_spread(name: str, weights: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Raise unless weights of the first shape give each element of a leaf its own."""
    if weights and (
        len(weights) != len(shape) or any(w not in (1, n) for w, n in zip(weights, shape))
    ):
        raise ValueError(
            f"{name!r} has shape {shape} but weight has shape {weights}. An array of "
            "weights must have as many dimensions as each leaf, and broadcast to it."
        )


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
