"""Copy the arrays of a call where they are, so that their owner may change or donate them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.adapter import Framework
from rlmetrics._base.arrays import as_array
from rlmetrics._base.frameworks import framework_of
from rlmetrics._base.weights import Weights
from rlmetrics._reduction import fast_masks
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.remote import RemoteCall, StackedScalar

_LONGEST_STACK = 64  # A longer stack would take JAX long to compile.

# About what a held call takes beside the elements of its arrays.
_BYTES_PER_CALL = 200
_BYTES_PER_LEAF = 40
_BYTES_PER_ARRAY = 128
_BYTES_PER_REMOTE_ARRAY = 512


def held(call: Call | RemoteCall) -> Call | RemoteCall:
    """The call with arrays of its own. It waits for no device."""
    if isinstance(call, RemoteCall):
        copies = _copies_of(list(call.arrays()))
        return call.map(lambda array: copies[id(array)])._replace(is_held=True)
    return fast_masks.selected(call) or _copy_on_host(call)


def _copy_on_host(call: Call) -> Call:
    values = list(call.values)
    for at in call.special:
        if isinstance(values[at], np.ndarray):
            values[at] = values[at].copy()
    weight = call.weight
    if isinstance(weight, Weights):
        weight = Weights(weight.array.copy(), weight.is_mask)
    return Call(call.leaves, values, call.special, weight, call.step)


def _copies_of(arrays: Sequence[Any]) -> dict[int, Any]:
    """A copy of each array, by its `id`. Scalars in one place are copied by one operation."""
    copies: dict[int, Any] = {}
    scalars: dict[tuple[Framework, Hashable], list[Any]] = {}
    for array in arrays:
        framework = framework_of(type(array))
        if framework is None or not framework.is_remote(array):
            copies[id(array)] = as_array("An array", array).copy()
        elif array.shape:
            copies[id(array)] = framework.copy(array)
        else:
            scalars.setdefault((framework, framework.place(array)), []).append(array)
    for (framework, _), alike in scalars.items():
        for start in range(0, len(alike), _LONGEST_STACK):
            few = alike[start : start + _LONGEST_STACK]
            stack = framework.stack(few)
            copies.update({id(scalar): StackedScalar(stack, at) for at, scalar in enumerate(few)})
    return copies


def bytes_of_numbers(count: int) -> int:
    """About how many bytes a call of `count` plain numbers takes while it waits."""
    return _BYTES_PER_CALL + _BYTES_PER_LEAF * count


def bytes_of(call: Call | RemoteCall) -> int:
    """About how many bytes a call takes while it waits."""
    size = bytes_of_numbers(len(call.leaves))
    if isinstance(call, RemoteCall):
        return size + sum(map(_bytes_of_remote_array, call.arrays()))
    for at in call.special:
        value = call.values[at]
        if isinstance(value, np.ndarray):
            size += _BYTES_PER_ARRAY + 8 * value.size  # A fold widens it to 8 bytes.
        elif isinstance(value, str):
            size += len(value)
    if isinstance(call.weight, Weights):
        size += call.weight.array.nbytes
    return size


def _bytes_of_remote_array(array: Any) -> int:
    if isinstance(array, StackedScalar):
        return _BYTES_PER_REMOTE_ARRAY
    return _BYTES_PER_REMOTE_ARRAY + int(math.prod(array.shape) * array.dtype.itemsize)
