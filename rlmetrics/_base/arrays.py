"""Read anything array-like as a numpy array of real numbers, and join such arrays.

An array here has a bool, integer or float dtype, or holds Python ints too large for int64.
"""

import functools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ParamSpec, Protocol, SupportsFloat, TypeVar

import numpy as np
import numpy.typing as npt

from rlmetrics._base.adapter import Framework, Sharding, slices_of
from rlmetrics._base.checks import describe

P = ParamSpec("P")
T = TypeVar("T")

Array = npt.NDArray[Any]
Shape = tuple[int, ...]


class ArrayLike(Protocol):
    def __array__(self) -> Any: ...


_Item = SupportsFloat | ArrayLike
Values = _Item | Sequence[_Item | list[Any] | tuple[Any, ...] | None]  # What `as_array` takes.

# 256 kB of float64: a block and one scratch copy stay in the L2 cache between passes.
BLOCK = 32_768

# The exact types of a "plain number": a scalar that needs no conversion or check.
_NUMPY_INTEGERS = [np.dtype(code).type for code in "bhilqBHILQ"]  # Each width, signed or not.
WHOLE_TYPES: frozenset[type] = frozenset({int, bool, np.bool_, *_NUMPY_INTEGERS})
NUMBER_TYPES: frozenset[type] = WHOLE_TYPES | {float, np.float16, np.float32, np.float64}

_MAX_DIMENSIONS = 32
_THIRD_PARTY = 2  # What `dtype.isbuiltin` is for bfloat16 and its relatives.

# A framework's `as_number`, for each of its own array types that `framework_of` has seen.
NUMBER_READERS: dict[type, Callable[[Any], complex | None]] = {}


def _find_framework(cls: type) -> Framework | None:
    """The adapter for arrays of this type, which is loaded when the first of them is seen."""
    # Nothing is imported to find out: whoever has an array has imported its framework already.
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "Tensor") and issubclass(cls, torch.Tensor):
        from rlmetrics._base import torch_tensors

        NUMBER_READERS.update(dict.fromkeys(torch_tensors.PLAIN, torch_tensors.as_number))
        return torch_tensors
    if cls.__name__ == "ArrayImpl" and "jax" in sys.modules:
        from rlmetrics._base import jax_arrays

        NUMBER_READERS[cls] = jax_arrays.as_number
        return jax_arrays
    return None


framework_of: Callable[[type], Framework | None] = functools.lru_cache(256)(_find_framework)


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` out of a function, which it would otherwise trace and miscompile."""
    disabled: list[Callable[P, T]] = []

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" not in sys.modules:  # Nothing can be compiled before that is imported.
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return run


def as_array(what: str, value: Any, depth: int = 0) -> Array:
    """Return `value` as an array, which may share its memory.

    Errors call it `what`. `depth` counts the lists around it, so that a cycle is noticed.
    """
    array = value if type(value) is np.ndarray else _convert(what, value, depth)
    dtype = array.dtype
    if dtype.isbuiltin == _THIRD_PARTY:
        if np.can_cast(dtype, np.float32):
            return array.astype(np.float32)
    elif dtype.kind in "biuf":
        return array if dtype.itemsize <= 8 else as_floats(array)
    elif dtype.kind == "O":
        return _convert(what, array.tolist(), depth + 1)
    raise TypeError(f"{what} must hold real numbers, got an array of {dtype}.")


def check_list_depth(what: str, depth: int) -> None:
    if depth > _MAX_DIMENSIONS:
        raise ValueError(f"{what} nests over {_MAX_DIMENSIONS} lists deep. Does it contain itself?")


def _convert(what: str, value: Any, depth: int) -> Array:
    check_list_depth(what, depth)
    if framework := framework_of(type(value)):
        return _from_framework(what, value, framework)
    if isinstance(value, np.ma.MaskedArray):
        return _from_masked_array(what, value, depth)
    if not isinstance(value, str | bytes | bytearray | type):
        if hasattr(value, "__array__") or isinstance(value, int) or _is_cupy(value):
            return _from_array_like(what, value)
        if isinstance(value, Real):
            return np.array(float(value))
        if isinstance(value, Sequence):
            return _from_sequence(what, list(value), depth)
    raise TypeError(
        f"{what} must be a real number, a list of them or an array, got {describe(value)}."
    )


def _from_masked_array(what: str, value: "np.ma.MaskedArray[Any, Any]", depth: int) -> Array:
    data = as_array(what, value.data, depth + 1)
    mask = np.ma.getmaskarray(value)
    return np.where(mask, np.nan, data) if mask.any() else data


def _is_cupy(value: object) -> bool:
    return hasattr(value, "__cuda_array_interface__") and hasattr(value, "get")


def _from_array_like(what: str, value: Any) -> Array:
    try:
        return np.asarray(value.get() if _is_cupy(value) else value)
    except (RuntimeError, TypeError) as error:  # Such as a JAX tracer.
        raise TypeError(f"{what} is an array that cannot be read: {error}") from error


def sharding_of(what: str, value: Any, framework: Framework) -> Sharding | None:
    """Check a framework's array without reading it. If it is global, say where its shards are."""
    try:
        return framework.sharding(value)
    except TypeError as error:
        raise TypeError(f"{what} {error}") from None


def _from_framework(what: str, value: Any, framework: Framework) -> Array:
    sharding = sharding_of(what, value, framework)
    if sharding is not None and sharding.local.keys() != sharding.holders.keys():
        raise TypeError(
            f"{what} is sharded over processes, and this call needs all of it. Gather it first, "
            "or pass this rank's own shard."
        )
    try:
        if sharding is None:
            return framework.read([value])[0]
        shards = framework.read(list(sharding.local.values()))
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{what} is an array that cannot be read: {error}") from error
    array = np.empty(value.shape, shards[0].dtype)
    for region, shard in zip(sharding.local, shards):
        array[slices_of(region)] = shard
    return array


def _from_sequence(what: str, items: list[Any], depth: int) -> Array:
    if NUMBER_TYPES.issuperset(map(type, items)):
        return from_numbers(items)
    parts = [as_array(what, none_as_nan(item), depth + 1) for item in items]
    check_not_ragged(what, [part.shape for part in parts])
    return join([part[np.newaxis] for part in parts])


def none_as_nan(item: Any) -> Any:
    """In a list, None stands for a missing value."""
    return math.nan if item is None else item


def check_not_ragged(what: str, shapes: Sequence[Shape]) -> None:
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
    first = parts[0]
    if all(part.ndim == 1 and part.dtype == first.dtype for part in parts):
        return np.concatenate(parts)
    shaped = [part for part in parts if row_shape_of(part) is not None] or [first]
    for part in shaped:
        check_row_shapes(shaped[0].shape[1:], part.shape[1:])
    filled = [part for part in shaped if len(part)] or shaped[:1]
    joined = np.concatenate(filled)
    if any(part.dtype.kind == "f" for part in filled):
        return as_floats(joined) if joined.dtype.kind == "O" else joined
    if joined.dtype.kind in "fO":  # No integer dtype holds them all, as for uint64 beside int64.
        return np.concatenate([part.astype(object) for part in filled])
    return joined


def row_shape_of(rows: Array) -> Shape | None:
    """The shape of one row, or None for an empty list, which fits rows of any shape."""
    return None if rows.shape == (0,) else rows.shape[1:]


def check_row_shapes(earlier: Shape, later: Shape) -> None:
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
