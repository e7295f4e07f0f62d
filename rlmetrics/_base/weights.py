"""Check weights, and go through an array in blocks that leave out what does not count."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import (
    BLOCK,
    NUMBER_TYPES,
    Array,
    Shape,
    as_array,
    as_float,
    as_floats,
    widen,
)


class Weights(NamedTuple):
    """A checked weight for each element, in the dtype that it came in."""

    array: Array
    is_mask: bool  # It has only 0 and 1, so it selects values and need not multiply them.

    @property
    def shape(self) -> Shape:
        return self.array.shape


# A float is shared among a leaf's elements, and with None each of them weighs 1.
Weight = float | Weights | None


class Block(NamedTuple):
    """Some values of an array, none of which has the weight 0."""

    values: Array
    weights: Array | None  # In float64. None if each value weighs 1.
    nans: int = 0  # How many NaN were left out.


def is_plain_weight(weight: Any) -> bool:
    """Whether it is a number that needs no further check."""
    return type(weight) in NUMBER_TYPES and 0 <= as_float(weight) < math.inf


def check_weight(weight: Any) -> float | Weights:
    """Check a weight that can be read at once. An array may share its memory with the result."""
    if is_plain_weight(weight):
        return float(weight)
    array = as_array("weight", weight)
    if array.dtype.kind == "O":
        array = as_floats(array)
    is_mask = _is_mask(array)
    if not is_mask:
        _check_range(array)
    return Weights(array, is_mask) if array.ndim else float(array)


def _is_mask(array: Array) -> bool:
    if array.dtype.kind == "b":
        return True
    if array.dtype.kind == "f":
        return all(((block == 0) | (block == 1)).all() for block in flat_blocks(array))
    # An integer other than 0 and 1, even a negative one, sets a bit above the lowest.
    return int(np.bitwise_or.reduce(array, axis=None)) in (0, 1)


def _check_range(array: Array) -> None:
    for block in flat_blocks(array):
        is_valid = (block >= 0) & (block < math.inf)
        if not is_valid.all():
            bad = float(block[~is_valid][0])
            raise ValueError(f"weight must be finite and not negative, got {bad}.")


def check_weight_shape(what: str, shape: Shape, weight_shape: Shape) -> None:
    """Raise unless an array of weights gives each element of the values `what` its own."""
    if weight_shape == shape:
        return
    has_same_axes = len(weight_shape) == len(shape)
    broadcasts = all(size in (1, full) for size, full in zip(weight_shape, shape))
    if not (has_same_axes and broadcasts):
        raise ValueError(
            f"{what} has shape {shape} but weight has shape {weight_shape}. An array of "
            "weights must have as many dimensions as each leaf, and broadcast to it."
        )


def spread(weight: float | Weights, array: Array) -> Array:
    """The weight of each element of `array`. It is no copy, so do not write to it."""
    if not isinstance(weight, Weights):
        return np.broadcast_to(_weight_of_each(weight, array), array.shape)
    if weight.shape == array.shape:
        return weight.array
    return np.broadcast_to(weight.array, array.shape)


def _weight_of_each(weight: float, array: Array) -> float:
    return weight / max(array.size, 1)


def flat_blocks(array: Array) -> Iterator[Array]:
    """The elements of `array`, row by row, in flat blocks."""
    for start in range(0, array.size, BLOCK):
        yield _flat_slice(array, start, min(start + BLOCK, array.size))


def _flat_slice(array: Array, start: int, stop: int) -> Array:
    """As `array.flat[start:stop]`, but ten times as fast, and with no copy of all of `array`."""
    if array.flags.c_contiguous or array.ndim == 1:
        return array.reshape(-1)[start:stop]
    row_size = array.size // len(array)
    first_row = start // row_size
    rows = array[first_row : math.ceil(stop / row_size)]
    start -= first_row * row_size
    stop -= first_row * row_size
    if row_size <= BLOCK // 8:  # The first and the last row add little to the copy.
        return rows.reshape(-1)[start:stop]
    parts = []
    for row in rows:
        parts.append(_flat_slice(row, start, min(stop, row_size)))
        start = 0
        stop -= row_size
    return np.concatenate(parts)


def weighted_blocks(array: Array, weight: Weight) -> Iterator[Block]:
    """The values of `array` that have a weight above 0, in their own dtype."""
    if weight is None:
        for values in flat_blocks(array):
            yield Block(values, None)
    elif isinstance(weight, Weights):
        for values, weights in zip(flat_blocks(array), flat_blocks(spread(weight, array))):
            has_weight = weights.astype(bool, copy=False)
            if weight.is_mask:
                yield Block(values[has_weight], None)
            else:
                yield Block(values[has_weight], as_floats(weights[has_weight]))
    else:
        each = _weight_of_each(weight, array)
        if each > 0:
            for values in flat_blocks(array):
                yield Block(values, np.full(len(values), each))


def present_blocks(array: Array, weight: Weight = None) -> Iterator[Block]:
    """The values of `array` that have a weight above 0, widened and without NaN."""
    return map(without_nans, weighted_blocks(array, weight))


def without_nans(block: Block) -> Block:
    """Widen the values of a block, and leave out its NaN."""
    values = widen(block.values)
    if values.dtype.kind != "f":
        return Block(values, block.weights)
    is_nan = np.isnan(values)
    nans = int(np.count_nonzero(is_nan))
    if not nans:
        return Block(values, block.weights)
    weights = None if block.weights is None else block.weights[~is_nan]
    return Block(values[~is_nan], weights, nans)
