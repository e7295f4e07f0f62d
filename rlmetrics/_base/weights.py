"""Check weights, and go through an array in blocks that leave out what does not count."""

import math
from collections.abc import Iterable, Iterator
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


def check_weight(weight: Any) -> float | Weights:
    """Check a weight that can be read at once. An array may share its memory with the result."""
    if type(weight) in NUMBER_TYPES and 0 <= as_float(weight) < math.inf:
        return float(weight)
    array = as_array("weight", weight)
    if array.dtype.kind == "O":
        array = as_floats(array)
    is_mask = array.dtype.kind == "b" or _check_range(array)
    return Weights(array, is_mask) if array.ndim else float(array)


def _check_range(array: Array) -> bool:
    """Raise unless all weights are allowed, and tell whether each is 0 or 1."""
    low = array.min(initial=0)
    high = array.max(initial=0)
    if not 0 <= low <= high < math.inf:
        raise ValueError(
            f"weight must be finite and not negative, got {high if low >= 0 else low}."
        )
    if high > 1:
        return False
    return array.dtype.kind != "f" or bool(np.count_nonzero(array) == array.sum(dtype=float))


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
    if isinstance(weight, Weights) and weight.shape == array.shape:
        return weight.array
    each = weight.array if isinstance(weight, Weights) else weight / max(array.size, 1)
    return np.broadcast_to(each, array.shape)


def _flat_blocks(*arrays: Array) -> Iterable[Any]:
    """The elements of arrays of one shape, row by row, in flat blocks that may be overwritten."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
    return np.nditer(arrays, flags, order="C", buffersize=BLOCK)


def weighted_blocks(array: Array, weight: Weight) -> Iterator[Block]:
    """The values of `array` that have a weight above 0, in their own dtype."""
    if weight is None:
        for values in _flat_blocks(array):
            yield Block(values, None)
        return
    is_mask = isinstance(weight, Weights) and weight.is_mask
    for values, weights in _flat_blocks(array, spread(weight, array)):
        has_weight = weights.astype(bool, copy=False)
        yield Block(values[has_weight], None if is_mask else as_floats(weights[has_weight]))


def present_blocks(array: Array, weight: Weight = None) -> Iterator[Block]:
    """The values of `array` that have a weight above 0, widened and without NaN."""
    return map(without_nans, weighted_blocks(array, weight))


def without_nans(block: Block) -> Block:
    """Widen the values of a block, and leave out its NaN."""
    values, weights, _ = block
    nans = 0
    if values.dtype.kind == "f":
        is_nan = np.isnan(values)
        if nans := int(np.count_nonzero(is_nan)):
            values = values[~is_nan]
            weights = None if weights is None else weights[~is_nan]
    return Block(widen(values), weights, nans)
