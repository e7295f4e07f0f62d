"""Partials as strict JSON types, and back.

What JSON lacks becomes an object with one key, its tag, such as `{"tuple": [1, 2]}`. A dict is
tagged too, so every object in an encoded value is a tag with its body.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import describe
from rlmetrics._base.plain_tuples import STORED_PLAIN
from rlmetrics.moments import Moments


def encode(value: Any) -> Any:
    """Return `value` as JSON types. A subclass is refused, since it would not come back as one."""
    cls = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if cls is float or isinstance(value, np.floating):
        return _encode_float(float(value))
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if cls is list:
        return [encode(item) for item in value]
    return _encode_tagged(value)


def _encode_float(number: float) -> float | dict[str, str]:
    if math.isfinite(number):
        return number
    return {"float": repr(number)}


def _encode_tagged(value: Any) -> dict[str, list[Any]]:
    cls = type(value)
    if cls is tuple or cls in STORED_PLAIN:
        return {"tuple": encode(list(value))}
    if cls is set:  # Sorted, so that equal sets give equal checksums.
        return {"set": sorted(encode(list(value)), key=repr)}
    if cls is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if cls is np.ndarray and value.dtype.kind in "biufO":
        return {"array": [value.dtype.name, list(value.shape), encode(value.ravel().tolist())]}
    if cls is Moments:
        return {"moments": encode(list(value._parts()))}
    raise TypeError(
        f"{describe(value)} cannot be saved. Build partials from None, numbers, strings, "
        "numpy arrays, Moments, and plain tuples, lists, sets and dicts."
    )


def decode(value: Any) -> Any:
    """Undo `encode`."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    [(tag, body)] = value.items()
    return _DECODERS[tag](decode(body))


def _decode_array(body: list[Any]) -> Array:
    dtype, shape, elements = body
    return np.array(elements, dtype=dtype).reshape(shape)


def _decode_moments(body: list[Any]) -> Moments:
    return Moments._from_parts(*body)


_DECODERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "array": _decode_array,
    "moments": _decode_moments,
}
