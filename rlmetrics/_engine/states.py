"""Saved states: their format, their checksum, and partials as strict JSON types."""

import copy
import hashlib
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import describe
from rlmetrics._base.plain_tuples import STORED_PLAIN
from rlmetrics.comm.protocol import Communicator
from rlmetrics.moments import Moments

T = TypeVar("T")

FORMAT = 1

_FIELDS = ("format", "kind", "rank", "size", "shared", "local", "extra")


def digest(value: object) -> str:
    """Return a short hash of JSON types, which does not depend on the order of their keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def seal(
    kind: str, comm: Communicator, *, shared: object, local: object, extra: object
) -> dict[str, Any]:
    """Return the state that a `state_dict` gives, with its checksum.

    Args:
        kind: The name of the class whose state it is.
        comm: Gives the rank that saves, and the size of its group.
        shared: What all ranks have alike. Like the next two, it is made of JSON types.
        local: The values that this rank has not shared yet, or something empty.
        extra: Whatever else the class needs.
    """
    state = {
        "format": FORMAT,
        "kind": kind,
        "rank": int(comm.rank),
        "size": int(comm.size),
        "shared": shared,
        "local": local,
        "extra": extra,
    }
    return {**state, "checksum": digest(state)}


def check(kind: str, state: object) -> None:
    """Raise unless `state` is a whole state of `kind` in a format that this release reads."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be what {kind}.state_dict() gave, got {describe(state)}.")
    version = state.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"This state has format {version}, which is newer than format {FORMAT}, the newest "
            "that this rlmetrics reads. Upgrade rlmetrics."
        )
    missing = [field for field in (*_FIELDS, "checksum") if field not in state]
    if missing:
        raise ValueError(f"This state is damaged, or not of a {kind}: it lacks {missing}.")
    if not _matches_checksum(state):
        raise ValueError("This state is damaged: its contents do not match its checksum.")
    if state["kind"] != kind:
        raise ValueError(f"This is the state of a {state['kind']}, not of a {kind}.")


def _matches_checksum(state: Mapping[str, Any]) -> bool:
    contents = {field: state[field] for field in _FIELDS}
    try:
        return bool(state["checksum"] == digest(contents))
    except (TypeError, ValueError):  # The contents are no longer JSON types.
        return False


def deep_copy(original: T, state: object, memo: dict[int, Any]) -> T:
    """What `copy.deepcopy` would make of `original`, if its `__getstate__` gave `state`."""
    twin = object.__new__(type(original))
    memo[id(original)] = twin  # First, since the state may refer back to the original.
    twin.__setstate__(copy.deepcopy(state, memo))  # type: ignore[attr-defined]
    return twin


def owns(state: Mapping[str, Any], comm: Communicator) -> bool:
    """Tell whether the unshared part of `state` belongs to this rank."""
    return bool(state["rank"] == comm.rank)


def warn_if_inexact(
    state: Mapping[str, Any], comm: Communicator, sharing_call: str, stacklevel: int = 3
) -> None:
    """Warn if loading `state` here may lose values that `sharing_call` had not yet shared."""
    has_fewer_ranks = comm.size < state["size"]
    if state["local"] and (has_fewer_ranks or not owns(state, comm)):
        warnings.warn(
            f"Rank {comm.rank} of {comm.size} is loading a state in which rank {state['rank']} of "
            f"{state['size']} had values that it had not shared. They return on that rank alone, "
            "and any that other ranks held are lost, so the resume may not be exact. Save right "
            f"after {sharing_call}, or load each rank's own state.",
            stacklevel=stacklevel,
        )


def check_same_history(kind: str, histories: Sequence[object]) -> None:
    """Raise unless all ranks give the same account of what they have shared so far."""
    for rank, history in enumerate(histories):
        if history != histories[0]:
            raise ValueError(
                f"The {kind} on rank {rank} has another history than the one on rank 0. Every "
                "rank must load a state from the same moment with load_state_dict, or none, and "
                "every rank must reset if one does."
            )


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
