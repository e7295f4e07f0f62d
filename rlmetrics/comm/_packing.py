"""Pickle a rank's items so that the bytes grow with their elements, and with nothing else.

Torch itself pickles the whole storage behind a view, anew for each view, takes about half a
millisecond for a tensor of any size, and rebuilds it on the sender's GPU. No framework is imported
to find its arrays: whoever has one has imported it already.
"""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_array
from rlmetrics._base.checks import as_list, import_optional

# The devices that this rank's own tensors came from, in order. Others' tensors arrive on them.
Devices = dict[Any, None]


def pack(items: object, devices: Devices) -> bytes:
    """Check and pickle `items`, and add the devices of their tensors to `devices`."""
    split_and_whole = _split_and_whole(items)
    file = io.BytesIO()
    try:
        _Pickler(file, devices).dump(split_and_whole)
    except Exception as error:
        raise TypeError(f"items cannot be pickled: {error}") from error
    return file.getvalue()


def unpack(data: bytes, devices: Devices) -> list[Any]:
    """The list of the items that any rank has packed."""
    split, whole = _Unpickler(data, devices).load()
    return list(split(whole))


def _split_and_whole(items: Any) -> tuple[Callable[[Any], list[Any]], object]:
    """What makes a list where it arrives, and of what. An array is far cheaper than its rows."""
    if _is_tensor(items):
        items = _unwrapped(items)
    if getattr(items, "ndim", 0):
        if type(items) is np.ndarray:
            return list, items
        if _is_tensor(items) and _is_plain_tensor(items):
            return _tensor_rows, items
        if _is_plain_jax_array(items):
            return _jax_rows, _read_jax_array(items)
    return list, as_list("items", items)


def _is_plain_jax_array(value: Any) -> bool:
    """Random keys and weak types are left out, since numpy has neither."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array):
        return False
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return not (is_key or value.weak_type)


def _read_jax_array(array: Any) -> Any:
    """`as_array` checks that this process has all of a global array, but it widens bfloat16."""
    if array.is_fully_addressable:
        return sys.modules["jax"].device_get(array)
    return as_array("items", array).astype(array.dtype)


def _jax_rows(array: Array) -> list[Any]:
    """Numpy splits it, because iterating over a JAX array compiles for each new length."""
    return list(import_optional("jax", extra="jax").device_put(list(array)))


@functools.cache
def _torch() -> Any:
    return import_optional("torch", extra="torch")


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _unwrapped(tensor: Any) -> Any:
    """The values of a `DTensor` or of a collective's result, whose wrappers cannot travel."""
    if hasattr(tensor, "device_mesh"):
        local = tensor.to_local()
        if local.shape != tensor.shape or any(each.is_partial() for each in tensor.placements):
            raise TypeError(
                f"items has a DTensor with the placements {tensor.placements}, and this call "
                "needs all of it. Call full_tensor() on every rank first, or pass to_local()."
            )
        tensor = local
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def _is_plain_tensor(tensor: Any) -> bool:
    """A subclass is left out, since it may iterate in its own way."""
    torch = _torch()
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and _has_dense_storage(tensor)


def _has_dense_storage(tensor: Any) -> bool:
    """Tell whether a tensor keeps its own elements in one storage.

    A meta tensor has none. A sparse, nested or wrapper tensor is pickled by torch as its inner
    tensors, each of which then comes to `reducer_override`.
    """
    torch = _torch()
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_meta)


def _tensor_rows(tensor: Any) -> list[Any]:
    """Each row is a leaf of autograd, as it would be had it travelled alone."""
    # To autograd a row is a view of the whole tensor, until it is itself detached.
    return [row.detach().requires_grad_(tensor.requires_grad) for row in tensor.detach()]


class _Pickler(pickle.Pickler):
    """Pickles each tensor, at any depth, as its own elements."""

    def __init__(self, file: io.BytesIO, devices: Devices) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._devices = devices

    def reducer_override(self, obj: Any) -> Any:
        if not _is_tensor(obj):
            return NotImplemented
        tensor = _unwrapped(obj)
        if not _has_dense_storage(tensor):
            return NotImplemented
        if tensor.is_quantized:  # Its bytes mean nothing without its scales.
            return tensor.cpu().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        self._devices[tensor.device] = None
        if type(tensor) is _torch().Tensor and not vars(tensor):
            return _from_elements, _elements_of(tensor)
        return _reduce_with_class_and_attributes(tensor)


class _Unpickler(pickle.Unpickler):
    """Gives `_from_elements` its first argument, which only the receiver knows."""

    def __init__(self, data: bytes, devices: Devices) -> None:
        super().__init__(io.BytesIO(data))
        self._devices = devices

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self._devices) if found is _from_elements else found


def _reduce_with_class_and_attributes(tensor: Any) -> Any:
    """Torch's own way to rebuild a subclass or attributes, around our way to rebuild the values."""
    reduced = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    rebuild, arguments, *rest = reduced
    if rebuild is not _torch()._tensor._rebuild_from_type_v2:
        return reduced  # Such as a Parameter, which pickles an inner tensor.
    _rebuild_values, subclass, _its_arguments, attributes = arguments
    compact_arguments = (_from_elements, subclass, _elements_of(tensor), attributes)
    return (rebuild, compact_arguments, *rest)


def _elements_of(tensor: Any) -> tuple[bytes, tuple[int, ...], Any, Any, bool]:
    """What `_from_elements` takes after `devices`. Bytes, as numpy lacks types such as bfloat16."""
    compact = _torch().empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    compact.copy_(tensor.detach().cpu())
    data = _bytes_of(compact).tobytes()
    return data, tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad


def _from_elements(
    devices: Devices,
    data: bytes,
    shape: tuple[int, ...],
    dtype: Any,
    device: Any,
    requires_grad: bool,
) -> Any:
    tensor = _torch().empty(shape, dtype=dtype, device="cpu")
    _bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
    # Only this rank's own tensors tell which GPU is its own. Any other would get a context of ours.
    if device not in devices:
        device = next((own for own in devices if own.type == device.type), "cpu")
    return tensor.to(device).requires_grad_(requires_grad)


def _bytes_of(contiguous: Any) -> Array:
    """A view of the memory of a tensor on the CPU."""
    return np.asarray(contiguous.view(-1).view(_torch().uint8))
