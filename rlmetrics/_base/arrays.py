"""Read anything array-like as a numpy array of real numbers.

An array here has a bool, integer or float dtype, or holds Python ints too large for int64.
"""

import functools
import math
import operator
import struct
import sys
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, Protocol, SupportsFloat

import numpy as np
import numpy.typing as npt

from rlmetrics._base.checks import describe

Array = npt.NDArray[Any]


class ArrayLike(Protocol):
    def __array__(self) -> Any: ...


_Item = SupportsFloat | ArrayLike
Values = _Item | Sequence[_Item | list[Any] | tuple[Any, ...] | None]  # What `as_array` takes.

# 256 kB of float64: a block and one scratch copy stay in the L2 cache between passes.
BLOCK = 32_768

WHOLE_TYPES = frozenset({int, bool, np.bool_, *(np.dtype(code).type for code in "bhilqBHILQ")})
NUMBER_TYPES = WHOLE_TYPES | {float, np.float16, np.float32, np.float64}

_MAX_DIMENSIONS = 32
_dtype_and_rank = operator.attrgetter("dtype", "ndim")


def as_array(what: str, value: Any, _depth: int = 0) -> Array:
    """Return `value` as an array, which may share its memory. Errors call it `what`."""
    if type(value) is not np.ndarray:
        value = _convert(what, value, _depth)
    array: Array = value
    dtype = array.dtype
    if dtype.kind in "biuf" and dtype.isbuiltin != 2:
        return array if dtype.itemsize <= 8 else as_floats(array)
    if dtype.kind == "O":
        return _convert(what, array.tolist(), _depth + 1)
    if dtype.isbuiltin == 2 and np.can_cast(dtype, np.float32):  # bfloat16 and its relatives
        return array.astype(np.float32)
    raise TypeError(f"{what} must hold real numbers, got an array of {dtype}.")


def _convert(what: str, value: Any, depth: int) -> Array:
    if depth > _MAX_DIMENSIONS:
        raise ValueError(f"{what} nests over {_MAX_DIMENSIONS} lists deep. Does it contain itself?")
    if isinstance(value, np.ma.MaskedArray):
        data = as_array(what, value.data, depth + 1)
        mask = np.ma.getmaskarray(value)
        return np.where(mask, np.nan, data) if mask.any() else data
    if hasattr(value, "detach") and hasattr(value, "is_complex"):
        return _from_torch(what, value)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        value = value.get()
    if not isinstance(value, str | bytes | bytearray | type):
        if hasattr(value, "__array__") or isinstance(value, int):
            try:
                return np.asarray(value)
            except (RuntimeError, TypeError) as error:  # Such as a JAX array that was donated.
                raise TypeError(f"{what} is an array that cannot be read: {error}") from error
        if isinstance(value, Real):
            return np.array(float(value))
        if isinstance(value, Sequence):
            return _from_sequence(what, list(value), depth)
    raise TypeError(
        f"{what} must be a real number, a list of them or an array, got {describe(value)}."
    )


def _from_torch(what: str, tensor: Any) -> Array:
    if tensor.is_complex():
        raise TypeError(f"{what} must hold real numbers, got a tensor of {tensor.dtype}.")
    try:
        tensor = tensor.detach().to_dense()
        if tensor.is_floating_point() and str(tensor.dtype)[6:] not in _NUMPY_FLOATS:
            tensor = tensor.float()
        array: Array = tensor.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{what} is a tensor whose values cannot be read: {error}") from error
    return array


_NUMPY_FLOATS = ("float16", "float32", "float64")


def _from_sequence(what: str, items: list[Any], depth: int) -> Array:
    if NUMBER_TYPES.issuperset(map(type, items)):
        return from_numbers(items)
    parts = [as_array(what, item, depth + 1) for item in items]
    shapes = sorted({part.shape for part in parts})
    if len(shapes) > 1:
        raise ValueError(
            f"{what} is a ragged list, with items of shapes {shapes[0]} and {shapes[1]}. "
            "Give them one shape, or flatten them."
        )
    return join([part[np.newaxis] for part in parts])


def from_numbers(items: Sequence[Any]) -> Array:
    """Make an array of plain numbers, without rounding integers if all of them are."""
    array = np.array(items)
    if items and array.dtype.kind in "fO" and WHOLE_TYPES.issuperset(map(type, items)):
        return np.array([int(item) for item in items], dtype=object)
    return as_floats(array) if array.dtype.kind == "O" else array


def scalar_reader(row: Sequence[Any]) -> Any:
    """What turns values like these into numbers, if all are tensors that may have one element."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)
    return functools.partial(map, tensor.item) if {*map(type, row)} == {tensor} else None


def as_rows(array: Array) -> Array:
    """Return `array` with a first axis: a single number is one row."""
    return array if array.ndim else array.reshape(1)


def join(parts: Sequence[Array]) -> Array:
    """Concatenate into a new array. Integers stay exact, and an empty part has no say in dtype."""
    if len({*map(_dtype_and_rank, parts)}) == 1 and parts[0].ndim == 1:
        return np.concatenate(parts)
    shaped = [part for part in parts if part.shape != (0,)] or parts[:1]
    first, *others = dict.fromkeys([part.shape[1:] for part in shaped])
    if others:
        check_row_shapes(first, others[0])
    parts = [part for part in shaped if len(part)] or shaped[:1]
    joined = np.concatenate(parts)
    if joined.dtype.kind not in "fO" or joined.dtype.kind == parts[0].dtype.kind == "f":
        return joined
    if any(part.dtype.kind == "f" for part in parts):
        return as_floats(joined) if joined.dtype.kind == "O" else joined
    return np.concatenate([part.astype(object) for part in parts])


def check_row_shapes(earlier: tuple[int, ...], later: tuple[int, ...]) -> None:
    if earlier != later:
        raise ValueError(
            f"rows of shape {later} cannot join rows of shape {earlier}. "
            "Only the first axis may differ."
        )


def as_float(number: Any) -> float:
    """`float(number)`, except that an integer beyond float64 becomes an infinity."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def as_floats(array: Array) -> Array:
    """Return `array` as float64, without a copy if it already is."""
    if array.dtype.kind == "O":
        return np.array([as_float(item) for item in array.flat]).reshape(array.shape)
    return array.astype(np.float64, copy=False)


def floats_of(numbers: Sequence[Any]) -> Array:
    """A read-only float64 array of plain numbers, three times as fast as by `np.array`."""
    try:
        return np.frombuffer(struct.Struct(f"{len(numbers)}d").pack(*numbers))
    except (OverflowError, struct.error):
        return np.array([as_float(number) for number in numbers])


def widen(array: Array) -> Array:
    """Return floats as float64, and bools and integers as int64 or else as Python ints."""
    kind = array.dtype.kind
    if kind == "f":
        return array.astype(np.float64, copy=False)
    if kind == "O" or (kind == "u" and array.size and int(array.max()) >= 2**63):
        return array.astype(object)
    return array.astype(np.int64, copy=False)


def present_blocks(
    array: Array, weights: Array | None = None
) -> Iterator[tuple[Array, Array | None, int]]:
    """Scan `array` in flat, widened blocks, without NaN and without values of weight 0.

    Yields each block's values, their weights, and how many NaN it skipped.
    """
    # Slicing `.flat` copies one block, where `reshape` would copy all of a strided array.
    flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
    flat_weights: Any = weights
    if weights is not None:
        flat_weights = weights.reshape(-1) if weights.flags.c_contiguous else weights.flat
    for start in range(0, len(flat), BLOCK):
        values, kept, nans = widen(flat[start : start + BLOCK]), None, 0
        if flat_weights is not None:
            kept = flat_weights[start : start + BLOCK]
            if not kept.all():
                values, kept = values[kept > 0], kept[kept > 0]
        if values.dtype.kind == "f":
            present = values == values
            nans = len(values) - int(np.count_nonzero(present))
            if nans:
                values, kept = values[present], None if kept is None else kept[present]
        yield values, kept, nans


def as_python(number: Any) -> Any:
    """Turn a numpy scalar into a Python number; leave anything else as it is."""
    return number.item() if isinstance(number, np.generic) else number


def snapshot(what: str, leaf: Any) -> Any:
    """Copy a leaf as None, a string, a Python number or a numpy array of its own."""
    if leaf is None or type(leaf) in (float, int, bool, str):
        return leaf
    if isinstance(leaf, str):
        return str.__str__(leaf)
    array = as_array(what, leaf)
    return array.copy() if array.ndim else array.item()
