"""The `Framework` of torch's tensors. This module is imported when the first one is seen."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.adapter import Region, Sharding, grouped
from rlmetrics._base.checks import import_optional

torch: Any = import_optional("torch", extra="torch")

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_NUMPY_FLOATS = frozenset({torch.float16, torch.float32, torch.float64})
_GATHER_FIRST = "Call full_tensor() on every rank first."


def _check(array: Any) -> None:
    if array.is_complex() or array.is_quantized:
        raise TypeError(f"must hold real numbers, got a tensor of {array.dtype}.")
    if array.is_meta:
        raise TypeError("is a meta tensor, which has no values.")
    if array.is_nested:
        raise TypeError("is a nested tensor. Pad it, and pass its mask as weight.")
    if _is_opaque(array):
        raise TypeError(
            f"is a {type(array).__name__}, whose values cannot be read. Pass a plain tensor, and "
            "any mask as weight."
        )
    if array.is_cuda and torch.cuda.is_current_stream_capturing():
        raise TypeError(
            "has no values while a CUDA graph is captured, and no replay would record them. "
            "Pass it after each replay."
        )


def _is_opaque(array: Any) -> bool:
    """Whether it is a wrapper such as `MaskedTensor`, which keeps its values to itself."""
    if type(array) in PLAIN or _is_dtensor(array) or _is_pending(array):
        return False
    return type(array.detach()).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_dtensor(array: Any) -> bool:
    return type(array) not in PLAIN and hasattr(array, "device_mesh")


def _is_pending(array: Any) -> bool:
    """Whether it wraps the result of a collective that may be under way."""
    return hasattr(array, "trigger_wait")


def sharding(array: Any) -> Sharding | None:
    _check(array)
    if not _is_dtensor(array):
        return None
    mesh = array.device_mesh.mesh
    ranks = tuple(mesh.flatten().tolist())
    holders = _holders(ranks, tuple(mesh.shape), tuple(array.placements), tuple(array.shape))
    process = torch.distributed.get_rank()
    local = {region: _plain(array.to_local()) for region in holders if process in holders[region]}
    if any(shard.shape != tuple(map(len, region)) for region, shard in local.items()):
        raise TypeError(f"is a DTensor that is not split as torch.chunk splits. {_GATHER_FIRST}")
    return Sharding(holders, local, process, torch.distributed.get_world_size(), "torch")


@functools.lru_cache(maxsize=256)
def _holders(
    ranks: tuple[int, ...], mesh_shape: tuple[int, ...], placements: Any, shape: tuple[int, ...]
) -> dict[Region, frozenset[int]]:
    holders: dict[Region, set[int]] = {}
    for rank, coordinates in zip(ranks, np.ndindex(mesh_shape)):
        region = tuple(map(range, shape))
        for placement, index, parts in zip(placements, coordinates, mesh_shape):
            region = _part_of(region, placement, index, parts)
        holders.setdefault(region, set()).add(rank)
    return {region: frozenset(group) for region, group in holders.items()}


def _part_of(region: Region, placement: Any, index: int, parts: int) -> Region:
    """What the rank at `index` holds of a region, along a mesh axis with `parts` ranks."""
    if type(placement).__name__ == "Shard":  # Its subclasses split otherwise.
        spans = list(region)
        span = spans[placement.dim]
        chunk = math.ceil(len(span) / parts)
        spans[placement.dim] = span[index * chunk : (index + 1) * chunk]
        return tuple(spans)
    if parts > 1 and not placement.is_replicate():
        raise TypeError(
            f"is a DTensor with the placement {placement!r}, whose values no rank knows "
            f"without communication. {_GATHER_FIRST}"
        )
    return region


def _plain(array: Any) -> Any:
    """Without its graph, dense, and out of the wrapper of a collective."""
    array = array.detach()
    if _is_pending(array):
        array = array.trigger_wait()
    return array if array.layout is torch.strided else array.to_dense()


def is_remote(array: Any) -> bool:
    # A subclass may be global or unfinished, even on the CPU.
    return not (array.is_cpu and type(array) in PLAIN)


def as_number(array: Any) -> complex | None:
    if array.is_cpu and not array.dim():  # `ndim` would add a tenth to a scalar's time.
        try:
            return array.item()  # type: ignore[no-any-return]
        except RuntimeError:  # Such as inside `vmap`. Reading it as an array will say so.
            pass
    return None


def place(array: Any) -> Hashable:
    return array.device, array.dtype


def stack(scalars: list[Any]) -> Any:
    with _no_autocast():
        return torch.stack([_plain(scalar) for scalar in scalars])


def _no_autocast() -> Any:
    return torch.autocast("cpu", enabled=False)  # Under it, float16 cannot be stacked or joined.


def copy(array: Any) -> Any:
    return _plain(array).clone()


def wait(copies: Sequence[Any]) -> None:
    """A transfer waits for this thread's stream only, so wait for all of each device."""
    for device in {each.device for each in copies}:
        backend: Any = getattr(torch, device.type, None)  # Such as `torch.cuda` or `torch.xpu`.
        if hasattr(backend, "current_stream"):
            backend.synchronize(device)


def read(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    if len(arrays) == 1 and not is_remote(arrays[0]):
        with contextlib.suppress(TypeError):  # Sparse, or of a type that numpy lacks.
            return [arrays[0].numpy(force=True)]
    values: dict[int, np.ndarray[Any, Any]] = {}
    for alike in grouped(arrays, place).values():
        values.update(zip(map(id, alike), _read_together(alike)))
    return [values[id(array)] for array in arrays]


def _read_together(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    """Read tensors of one device and dtype by one transfer."""
    if len(arrays) == 1:
        return [_to_numpy(_plain(arrays[0]))]
    with _no_autocast():
        flat = _to_numpy(torch.cat([_plain(array).flatten() for array in arrays]))
    offsets = itertools.accumulate(map(torch.numel, arrays), initial=0)
    bounds = itertools.pairwise(offsets)
    return [flat[start:stop].reshape(each.shape) for each, (start, stop) in zip(arrays, bounds)]


def _to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    tensor = tensor.cpu()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    values: np.ndarray[Any, Any] = tensor.numpy(force=True)
    return values
