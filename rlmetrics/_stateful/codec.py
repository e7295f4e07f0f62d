"""Partials as strict JSON types, and back."""

import math
from typing import Any

import numpy as np

from rlmetrics._base.checks import describe
from rlmetrics._base.plain_tuples import STORED_PLAIN
from rlmetrics.moments import Moments


def encode(value: Any) -> Any:
    """Encode `value`. What JSON lacks becomes an object with one key, which names the type."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple or kind in STORED_PLAIN:
        return {"tuple": encode(list(value))}
    if kind is set:
        return {"set": sorted(encode(list(value)), key=repr)}
    if kind is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if kind is np.ndarray and value.dtype.kind in "biufO":
        return {"array": [value.dtype.name, list(value.shape), encode(value.ravel().tolist())]}
    if kind is Moments:
        return {"moments": encode(list(value._parts()))}
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, np.floating):
        return encode(float(value))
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
    ((tag, body),) = value.items()
    return _DECODERS[tag](decode(body))


_DECODERS: dict[str, Any] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "array": lambda parts: np.array(parts[2], dtype=parts[0]).reshape(parts[1]),
    "moments": lambda parts: Moments._from_parts(*parts),
}
