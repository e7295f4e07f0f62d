"""The `Framework` of torch's tensors. This module is imported when the first one is seen."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.adapter import Sharding, grouped
from rlmetrics._base.checks import import_optional
from rlmetrics._base.regions import Region, whole

torch: Any = import_optional("torch", extra="torch")

_is_cpu = operator.attrgetter("is_cpu")
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_CPU_BUILD = hasattr(torch, "accelerator") and torch.accelerator.current_accelerator() is None
_REAL = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.bfloat16, torch.float16, torch.float32, torch.float64}
)
_WHOLE = "Call full_tensor() on every rank first."


def check(array: Any) -> None:
    if array.is_complex() or array.is_quantized:
        raise TypeError(f"must hold real numbers, got a tensor of {array.dtype}.")
    if array.is_meta or array.is_nested:
        raise TypeError("is a meta or nested tensor, whose values cannot be read.")


def sharding(array: Any) -> Sharding | None:
    if type(array) in _PLAIN or not hasattr(array, "device_mesh"):
        return None
    mesh, process = array.device_mesh.mesh, torch.distributed.get_rank()
    ranks, placements = tuple(mesh.flatten().tolist()), tuple(array.placements)
    holders = _holders(ranks, tuple(mesh.shape), placements, tuple(array.shape))
    local = {region: _plain(array.to_local()) for region in holders if process in holders[region]}
    if any(shard.shape != tuple(b - a for a, b in region) for region, shard in local.items()):
        raise TypeError(f"is a DTensor that is not split as torch.chunk splits. {_WHOLE}")
    return Sharding(holders, local, process, torch.distributed.get_world_size(), "torch")


@functools.lru_cache(maxsize=256)
def _holders(
    ranks: tuple[int, ...], mesh: tuple[int, ...], placements: Any, shape: tuple[int, ...]
) -> dict[Region, frozenset[int]]:
    holders: dict[Region, set[int]] = {}
    for rank, coordinates in zip(ranks, itertools.product(*map(range, mesh))):
        region = [*whole(shape)]
        for placement, index, parts in zip(placements, coordinates, mesh):
            if type(placement).__name__ == "Shard":
                start, stop = region[placement.dim]
                chunk = -(-(stop - start) // parts)
                start = min(start + index * chunk, stop)
                region[placement.dim] = start, min(start + chunk, stop)
            elif parts > 1 and not placement.is_replicate():
                raise TypeError(
                    f"is a DTensor with the placement {placement!r}, whose values no rank knows "
                    f"without communication. {_WHOLE}"
                )
        holders.setdefault(tuple(region), set()).add(rank)
    return {region: frozenset(group) for region, group in holders.items()}


def _plain(array: Any) -> Any:
    """Without its graph, dense, and out of the wrapper of a collective that is under way."""
    array = array.detach()
    array = array.trigger_wait() if hasattr(array, "trigger_wait") else array
    return array if array.layout is torch.strided else array.to_dense()


def is_remote(array: Any) -> bool:
    return not (array.is_cpu and type(array) in _PLAIN)


def as_numbers(values: list[Any]) -> list[Any]:
    try:
        return [
            x.item() if type(x) in _PLAIN and x.is_cpu and not x.ndim and x.dtype in _REAL else x
            for x in values
        ]
    except RuntimeError:  # Such as inside `vmap`. Reading it as an array will say so.
        return values


def place(array: Any) -> Hashable:
    return array.device, array.dtype


def stack(scalars: list[Any]) -> Any:
    return torch.stack([_plain(scalar) for scalar in scalars])


def copy(array: Any) -> Any:
    return _plain(array).clone()


def read(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    if len(arrays) == 1 and not is_remote(arrays[0]):
        with contextlib.suppress(TypeError):  # Sparse, or of a type that numpy lacks.
            return [arrays[0].numpy(force=True)]
    found = {}
    for indices in grouped(range(len(arrays)), lambda i: place(arrays[i])).values():
        parts = [_plain(arrays[index]) for index in indices]
        if parts[0].is_cuda:  # They may have been copied on another thread's stream.
            torch.cuda.synchronize(parts[0].device)
        joined = torch.cat([part.reshape(-1) for part in parts]) if parts[1:] else parts[0]
        joined = joined.cpu()
        if joined.is_floating_point() and str(joined.dtype)[6:] not in _NUMPY_FLOATS:
            joined = joined.float()
        values, start = joined.numpy(force=True), 0
        for index, part in zip(indices, parts):
            stop = start + part.numel()
            found[index] = values[start:stop].reshape(part.shape) if parts[1:] else values
            start = stop
    return [found[index] for index in range(len(arrays))]


_NUMPY_FLOATS = ("float16", "float32", "float64")
