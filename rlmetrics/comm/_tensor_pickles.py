"""Pickle each torch tensor as its own elements. This module is imported only once torch is.

Torch pickles the whole storage behind a view, anew for each view, and takes about half a
millisecond for a tensor of any size.
"""

import io
import pickle
from typing import Any

import numpy as np

from rlmetrics._base.checks import import_optional

torch: Any = import_optional("torch", extra="torch")


def dumps(obj: object) -> bytes:
    """As `pickle.dumps`, but what it gives for a tensor grows with that tensor's elements only."""
    file = io.BytesIO()
    _TensorPickler(file, pickle.HIGHEST_PROTOCOL).dump(obj)
    return file.getvalue()


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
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
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_meta)


def _reduce_with_class_and_attributes(tensor: Any) -> Any:
    """Torch's own way to rebuild a subclass or attributes, around our way to rebuild the values."""
    reduced = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    rebuild, arguments, *rest = reduced
    if rebuild is not torch._tensor._rebuild_from_type_v2:
        return reduced  # Such as a Parameter, which pickles an inner tensor.
    _rebuild_values, subclass, _its_arguments, attributes = arguments
    compact_arguments = (_from_elements, subclass, _elements_of(tensor), attributes)
    return (rebuild, compact_arguments, *rest)


def _elements_of(tensor: Any) -> tuple[bytes, tuple[int, ...], Any, str, bool]:
    """The arguments of `_from_elements`. Bytes, because numpy lacks types such as bfloat16."""
    compact = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    compact.copy_(tensor.detach())
    data = _bytes_of(compact).tobytes()
    return data, tuple(tensor.shape), tensor.dtype, str(tensor.device), tensor.requires_grad


def _from_elements(
    data: bytes, shape: tuple[int, ...], dtype: Any, device: str, requires_grad: bool
) -> Any:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
    return tensor.to(device).requires_grad_(requires_grad)


def _bytes_of(contiguous: Any) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """A view of the memory of a tensor on the CPU."""
    return np.asarray(contiguous.view(-1).view(torch.uint8))
