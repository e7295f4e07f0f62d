"""Quick ways to get the real numbers out of leaves, for the tape.

A reader takes all leaves of a dict, and gives one plain number for each slot. It raises
`TypeError` or `RuntimeError` if they are not of the sort that it was chosen for.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES

Reader = Callable[[Iterable[Any]], Iterable[Any]]

_SMALL_ARRAY = 128  # Up to this size, copying the elements costs less than calling numpy.

# The method returns a float as it is and refuses anything else: a check and a copy in one pass.
_read_floats: Reader = functools.partial(map, float.conjugate)


def _read_numbers(leaves: Iterable[Any]) -> Iterable[Any]:
    if not NUMBER_TYPES.issuperset(map(type, leaves)):
        raise TypeError
    return leaves


def _read_tensors(leaves: Iterable[Any]) -> Iterable[Any]:
    return _read_numbers([*map(_tensor_type().item, leaves)])


def _tensor_type() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", None)


def reader_for(leaves: list[Any]) -> Reader | None:
    """The quickest reader for leaves like these, if there is one."""
    kinds = set(map(type, leaves))
    if kinds == {float}:
        return _read_floats
    if kinds == {_tensor_type()}:
        return _read_tensors
    return _read_numbers if kinds <= NUMBER_TYPES else None


def reader_for_dicts(dicts: list[dict[Any, Any]]) -> Reader | None:
    """A reader for flat dicts with the same keys as these, if there is one for their leaves."""
    read = reader_for([leaf for inner in dicts for leaf in inner.values()])
    if read is None:
        return None
    all_keys = [[*inner] for inner in dicts]

    def read_dicts(given: Iterable[Any]) -> Iterable[Any]:
        leaves: list[Any] = []
        for inner, keys in zip(given, all_keys):
            if type(inner) is not dict or [*inner] != keys:
                raise TypeError
            leaves += inner.values()
        return read(leaves)

    return read_dicts


def few_numbers(leaf: Any) -> list[Any] | None:
    """The elements of a number, or of a small array or tensor of real numbers. Else None."""
    kind = type(leaf)
    if kind in NUMBER_TYPES:
        return [leaf]
    if kind is np.ndarray:
        fits = leaf.size <= _SMALL_ARRAY and leaf.dtype.type in NUMBER_TYPES
        return leaf.ravel().tolist() if fits else None
    if kind is _tensor_type() and leaf.numel() <= _SMALL_ARRAY:
        try:
            numbers = leaf.flatten().tolist() if leaf.ndim else [leaf.item()]
        except RuntimeError:
            return None
        return numbers if numbers and type(numbers[0]) is not complex else None
    return None
