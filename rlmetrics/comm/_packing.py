"""Pickle a rank's items so that the bytes grow with their elements, and with nothing else.

Torch itself pickles the whole storage behind a view, anew for each view, and takes about half a
millisecond for a tensor of any size. No framework is imported here: whoever has one of its arrays
has imported it already.
"""

import io
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import as_list, import_optional


class Packed:
    """Checked items. Their pickle loads as a list of them."""

    def __init__(self, items: Iterable[object]) -> None:
        self._split_and_whole = _split_and_whole(items)

    def __reduce__(self) -> tuple[Callable[[bytes], list[Any]], tuple[bytes]]:
        file = io.BytesIO()
        pickler = _TensorPickler if sys.modules.get("torch") else pickle.Pickler
        pickler(file, pickle.HIGHEST_PROTOCOL).dump(self._split_and_whole)
        return _unpack, (file.getvalue(),)


def _unpack(data: bytes) -> list[Any]:
    split, whole = pickle.loads(data)
    items: list[Any] = split(whole)
    return items


def _split_and_whole(items: Any) -> tuple[Callable[[Any], list[Any]], object]:
    """What makes a list where it arrives, and of what. An array is far cheaper than its rows."""
    if getattr(items, "ndim", 0):
        if type(items) is np.ndarray:
            return list, items
        if _is_plain_tensor(items):
            return _tensor_rows, items
        if _is_plain_jax_array(items):
            return _jax_rows, np.asarray(items)
    return list, as_list("items", items)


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


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules["torch"]
        if not isinstance(obj, torch.Tensor) or not _has_dense_storage(obj):
            return NotImplemented
        if obj.is_quantized:  # Its bytes mean nothing without its scales.
            return obj.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(obj) is torch.Tensor and not vars(obj):
            return _from_elements, _elements_of(obj)
        return _reduce_with_class_and_attributes(obj)


def _has_dense_storage(tensor: Any) -> bool:
    """Tell whether a tensor keeps its own elements in one storage.

    A meta tensor has none. A sparse, nested or wrapper tensor is pickled by torch as its inner
    tensors, each of which then comes to `reducer_override`.
    """
    torch = sys.modules["torch"]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_meta)


def _reduce_with_class_and_attributes(tensor: Any) -> Any:
    """Torch's own way to rebuild a subclass or attributes, around our way to rebuild the values."""
    reduced = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    rebuild, arguments, *rest = reduced
    if rebuild is not sys.modules["torch"]._tensor._rebuild_from_type_v2:
        return reduced  # Such as a Parameter, which pickles an inner tensor.
    _rebuild_values, subclass, _its_arguments, attributes = arguments
    compact_arguments = (_from_elements, subclass, _elements_of(tensor), attributes)
    return (rebuild, compact_arguments, *rest)


def _elements_of(tensor: Any) -> tuple[bytes, tuple[int, ...], Any, str, bool]:
    """The arguments of `_from_elements`. Bytes, because numpy lacks types such as bfloat16."""
    compact = sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    compact.copy_(tensor.detach())
    data = _bytes_of(compact).tobytes()
    return data, tuple(tensor.shape), tensor.dtype, str(tensor.device), tensor.requires_grad


def _from_elements(
    data: bytes, shape: tuple[int, ...], dtype: Any, device: str, requires_grad: bool
) -> Any:
    tensor = import_optional("torch", extra="torch").empty(shape, dtype=dtype, device="cpu")
    _bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
    return tensor.to(device).requires_grad_(requires_grad)


def _bytes_of(contiguous: Any) -> Array:
    """A view of the memory of a tensor on the CPU."""
    return np.asarray(contiguous.view(-1).view(sys.modules["torch"].uint8))
