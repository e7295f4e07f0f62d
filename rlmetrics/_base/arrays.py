"""Read anything array-like as a numpy array of real numbers.

An array here has a bool, integer or float dtype, or holds Python ints too large for int64.
"""

import math
import operator
import struct
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, Protocol, SupportsFloat

import numpy as np
import numpy.typing as npt

from rlmetrics._base.adapter import Framework, Region, Sharding, whole
from rlmetrics._base.checks import describe
from rlmetrics._base.frameworks import framework_of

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
    if framework := framework_of(type(value)):
        return _from_framework(what, value, framework)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        value = value.get()
    if not isinstance(value, str | bytes | bytearray | type):
        if hasattr(value, "__array__") or isinstance(value, int):
            try:
                return np.asarray(value)
            except (RuntimeError, TypeError) as error:  # Such as a JAX tracer.
                raise TypeError(f"{what} is an array that cannot be read: {error}") from error
        if isinstance(value, Real):
            return np.array(float(value))
        if isinstance(value, Sequence):
            return _from_sequence(what, list(value), depth)
    raise TypeError(
        f"{what} must be a real number, a list of them or an array, got {describe(value)}."
    )


def sharding_of(what: str, value: Any) -> Sharding | None:
    """Check a framework's array without reading it. If it is global, say where its shards are."""
    framework: Any = framework_of(type(value))
    try:
        framework.check(value)
        sharding: Sharding | None = framework.sharding(value)
    except TypeError as error:
        raise TypeError(f"{what} {error}") from None
    return sharding


def _from_framework(what: str, value: Any, framework: Framework) -> Array:
    sharding = sharding_of(what, value)
    if sharding is not None and sharding.local.keys() != sharding.holders.keys():
        raise TypeError(
            f"{what} is sharded over processes, and this call needs all of it. Gather it first, "
            "or pass this rank's own shard."
        )
    try:
        if sharding is None:
            return framework.read([value])[0]
        pieces = zip(sharding.local, framework.read([*sharding.local.values()]))
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{what} is an array that cannot be read: {error}") from error
    return paste([(at, as_array(what, x)) for at, x in pieces], whole(value.shape))[0]


def paste(pieces: Sequence[tuple[Region, Array]], region: Region) -> tuple[Array, Array]:
    """What `pieces` of an array have of `region`, with zeros elsewhere, and where that is."""
    shape = [stop - start for start, stop in region]
    if len(pieces) == 1 and pieces[0][0] == region:
        return pieces[0][1].reshape(shape), np.broadcast_to(True, shape)
    dtype = np.result_type(*{piece.dtype for _, piece in pieces} or [float])
    values, filled = np.zeros(shape, dtype), np.zeros(shape, bool)
    for at, piece in pieces:
        common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(at, region)]
        if all(start < stop for start, stop in common):
            source, target = (
                tuple(slice(a - origin, b - origin) for (a, b), (origin, _) in zip(common, frame))
                for frame in (at, region)
            )
            values[target] = piece.reshape([stop - start for start, stop in at])[source]
            filled[target] = True
    return values, filled


def _from_sequence(what: str, items: list[Any], depth: int) -> Array:
    if NUMBER_TYPES.issuperset(map(type, items)):
        return from_numbers(items)
    parts = [as_array(what, math.nan if item is None else item, depth + 1) for item in items]
    check_ragged(what, [part.shape for part in parts])
    return join([part[np.newaxis] for part in parts])


def check_ragged(what: str, shapes: Sequence[tuple[int, ...]]) -> None:
    first, *others = sorted(set(shapes))
    if others:
        raise ValueError(
            f"{what} is a ragged list, with items of shapes {first} and {others[0]}. "
            "Give them one shape, or flatten them."
        )


def from_numbers(items: Sequence[Any]) -> Array:
    """Make an array of plain numbers, without rounding integers if all of them are."""
    array = np.array(items)
    if items and array.dtype.kind in "fO" and WHOLE_TYPES.issuperset(map(type, items)):
        return np.array([int(item) for item in items], dtype=object)
    return as_floats(array) if array.dtype.kind == "O" else array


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
