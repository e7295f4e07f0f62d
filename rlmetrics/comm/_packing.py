"""Wrap a rank's items so that their pickle grows with their elements, and with nothing else.

A pickle calls the function that `__reduce__` names when it is loaded. So each wrapper here leaves
as something small, and arrives as the list of items.
"""

import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import as_list, import_optional


def pack(items: Iterable[object]) -> Any:
    """Check `items`, and return an object whose pickle loads as a list of them."""
    sendable: object = _whole_array(items)
    if sendable is None:
        sendable = as_list("items", items)
    if sys.modules.get("torch") is None:  # Then there is no tensor among them.
        return sendable
    return _WithCompactTensors(sendable)


class _Rows:
    """An array that travels whole, and that `split` makes into its rows where it arrives."""

    def __init__(self, split: Callable[[Any], list[Any]], array: object) -> None:
        self._split = split
        self._array = array

    def __reduce__(self) -> tuple[Callable[[Any], list[Any]], tuple[object]]:
        return self._split, (self._array,)


class _WithCompactTensors:
    """An object whose tensors, at any depth, travel without the storage that they are views of."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        from rlmetrics.comm import _tensor_pickles

        return pickle.loads, (_tensor_pickles.dumps(self._obj),)


def _whole_array(items: Any) -> _Rows | None:
    """A fast path: one array is several times smaller and quicker to send than its rows."""
    if type(items) is np.ndarray and items.ndim > 0:
        return _Rows(list, items)
    if _is_plain_tensor(items) and items.ndim > 0:
        return _Rows(_tensor_rows, items)
    if _is_plain_jax_array(items) and items.ndim > 0:
        return _Rows(_jax_rows, np.asarray(items))
    return None


def _is_plain_tensor(value: Any) -> bool:
    """A subclass is left out, since it may iterate in its own way."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout is torch.strided and not value.is_nested


def _tensor_rows(tensor: Any) -> list[Any]:
    """Each row is a leaf of autograd, as it would be had it travelled alone."""
    # To autograd a row is a view of the whole tensor, until it is itself detached.
    return [row.detach().requires_grad_(tensor.requires_grad) for row in tensor.detach()]


def _is_plain_jax_array(value: Any) -> bool:
    """Random keys and weak types are left out, since numpy has neither."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array):
        return False
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return not (is_key or value.weak_type)


def _jax_rows(array: Array) -> list[Any]:
    """Numpy splits it, because iterating over a JAX array compiles for each new length."""
    return list(import_optional("jax", extra="jax").device_put(list(array)))
