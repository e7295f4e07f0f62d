"""The `Framework` of JAX's arrays. This module is imported when the first one is seen."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.adapter import Sharding, grouped
from rlmetrics._base.checks import import_optional
from rlmetrics._base.regions import Region

jax: Any = import_optional("jax", extra="jax")

# Before that, `device_put` may give the same buffer back, and a donation would take our copy too.
_CAN_COPY = jax.__version_info__ >= (0, 6)

_FAN = 16  # How many arrays are stacked at a time before a transfer.
_LARGE = 1 << 14  # An array with more elements is worth a transfer of its own.
_MOST_PROGRAMS = 64

# JAX compiles once for each number, shape and place of arguments, so all of them are bounded.
_stacked = jax.jit(lambda *arrays: jax.numpy.stack(arrays))
_compiled: set[Hashable] = set()


@contextlib.contextmanager
def _apart(dtype: Any) -> Iterator[None]:
    """Our copies must not take on the caller's mesh, trace, checks or width of numbers."""
    with contextlib.ExitStack() as contexts:
        if hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty:
            contexts.enter_context(jax.set_mesh(None))
        if dtype.itemsize == 8:
            owner = jax if hasattr(jax, "enable_x64") else jax.experimental
            contexts.enter_context(owner.enable_x64(True))
        with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
            yield


def check(array: Any) -> None:
    if array.is_deleted():
        raise TypeError("is an array that cannot be read: it has been deleted or donated.")
    if array.dtype.kind == "c":
        raise TypeError(f"must hold real numbers, got an array of {array.dtype}.")


def sharding(array: Any) -> Sharding | None:
    if _where(array.sharding)[0]:
        return None
    local = {_region(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    holders = _holders(array.sharding, array.shape)
    return Sharding(holders, local, jax.process_index(), jax.process_count(), "jax")


@functools.lru_cache(maxsize=256)
def _holders(layout: Any, shape: tuple[int, ...]) -> dict[Region, frozenset[int]]:
    holders: dict[Region, set[int]] = {}
    for device, index in layout.devices_indices_map(shape).items():
        holders.setdefault(_region(index, shape), set()).add(device.process_index)
    return {region: frozenset(group) for region, group in holders.items()}


def _region(index: tuple[slice, ...], shape: tuple[int, ...]) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape))


def is_remote(array: Any) -> bool:
    if not _CAN_COPY:
        return not array.is_fully_addressable
    return array.is_deleted() or not (array.is_ready() and all(_where(array.sharding)))


@functools.lru_cache(maxsize=256)
def _where(layout: Any) -> tuple[bool, bool]:
    """Whether such arrays are local, and whether they are on the CPU."""
    return layout.is_fully_addressable, all(each.platform == "cpu" for each in layout.device_set)


def as_numbers(values: list[Any]) -> list[Any]:
    return [np.asarray(value).item() if _is_ready_scalar(value) else value for value in values]


def _is_ready_scalar(value: Any) -> bool:
    if type(value).__name__ != "ArrayImpl":
        return False
    return not (value.shape or value.dtype.kind == "c" or is_remote(value))


def place(array: Any) -> Hashable:
    return array.sharding, array.dtype, array.committed


def stack(scalars: list[Any]) -> Any:
    padding = (1 << (len(scalars) - 1).bit_length()) - len(scalars)
    with _apart(scalars[0].dtype):
        # A Python scalar's array is weakly typed. Each mix of the two sorts would be a new program.
        if len({scalar.weak_type for scalar in scalars}) > 1:
            scalars = [x.astype(x.dtype) if x.weak_type else x for x in scalars]
        return _stacked(*scalars, *scalars[:1] * padding)


def copy(array: Any) -> Any:
    with _apart(array.dtype):
        return jax.device_put(array, may_alias=False)  # This compiles nothing.


def read(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    if len(arrays) == 1:
        return [np.asarray(arrays[0])]
    groups = grouped(
        range(len(arrays)), lambda i: (place(arrays[i]), arrays[i].shape, arrays[i].weak_type)
    )
    stacks = [_few(sort, [arrays[index] for index in group]) for sort, group in groups.items()]
    found: dict[int, Any] = {}
    for group, blocks in zip(groups.values(), jax.device_get(stacks)):
        shape = arrays[group[0]].shape
        rows = np.concatenate([block.reshape(-1) for block in blocks])
        size = arrays[group[0]].size
        found |= {i: rows[n * size : (n + 1) * size].reshape(shape) for n, i in enumerate(group)}
    return [found[index] for index in range(len(arrays))]


def _few(sort: Hashable, arrays: list[Any]) -> list[Any]:
    """Stack alike arrays on their device, with padding at the end, until few are left."""
    small = 0 < arrays[0].size <= _LARGE
    while len(arrays) > 4 and small and (sort in _compiled or len(_compiled) < _MOST_PROGRAMS):
        _compiled.add(sort)
        arrays = arrays + arrays[:1] * (-len(arrays) % _FAN)
        with _apart(arrays[0].dtype):
            arrays = [_stacked(*arrays[at : at + _FAN]) for at in range(0, len(arrays), _FAN)]
    return arrays
