"""The `Framework` of JAX's arrays. This module is imported when the first one is seen."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.adapter import Region, Sharding, grouped
from rlmetrics._base.checks import import_optional

jax: Any = import_optional("jax", extra="jax")

# Before 0.6, `device_put` may give the same buffer back, and a donation would take our copy too.
# With those releases no local array counts as remote, so each is read at once.
_CAN_COPY = jax.__version_info__ >= (0, 6)

_FEW = 4  # Up to this many arrays are transferred one by one.
_PER_STACK = 16  # More are first stacked on their device, this many at a time.
_LARGE = 1 << 14  # An array with more elements is worth a transfer of its own.

# JAX compiles it anew for each number, shape and place of arguments, and keeps each program. So
# stacks are padded to a few lengths, and past `_MOST_PROGRAMS` new shapes are not stacked.
_stacked = jax.jit(lambda *arrays: jax.numpy.stack(arrays))
_compiled: set[Hashable] = set()  # Each `_signature` for which `_as_few` has compiled.
_MOST_PROGRAMS = 64


@contextlib.contextmanager
def _own_settings(dtype: Any) -> Iterator[None]:
    """Our copies must not take on the caller's trace, checks, mesh or width of numbers."""
    with contextlib.ExitStack() as settings:
        settings.enter_context(jax.core.eval_context())
        settings.enter_context(jax.debug_nans(False))
        settings.enter_context(jax.debug_infs(False))
        if _CAN_COPY and not jax.sharding.get_abstract_mesh().empty:
            settings.enter_context(_no_mesh())
        if dtype.itemsize == 8:
            settings.enter_context(_wide_numbers())
        yield


def _no_mesh() -> Any:
    empty = jax.sharding.Mesh(np.empty((), object), ())  # None is allowed only from JAX 0.10.
    if hasattr(jax, "set_mesh"):
        return jax.set_mesh(empty)
    return jax.sharding.use_mesh(empty)


def _wide_numbers() -> Any:
    if hasattr(jax, "enable_x64"):
        return jax.enable_x64(True)
    return jax.experimental.enable_x64(True)


def sharding(array: Any) -> Sharding | None:
    if array.is_deleted():
        raise TypeError("is an array that cannot be read: it has been deleted or donated.")
    if array.dtype.kind == "c":
        raise TypeError(f"must hold real numbers, got an array of {array.dtype}.")
    if array.is_fully_addressable:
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
    return tuple(range(size)[part] for part, size in zip(index, shape))


def is_remote(array: Any) -> bool:
    if not _CAN_COPY:
        return not array.is_fully_addressable
    # A deleted array cannot say whether it is ready. As a remote one, `sharding` refuses it.
    return array.is_deleted() or not (array.is_ready() and _is_on_this_host(array.sharding))


@functools.lru_cache(maxsize=256)
def _is_on_this_host(layout: Any) -> bool:
    is_on_cpu = all(device.platform == "cpu" for device in layout.device_set)
    return is_on_cpu and layout.is_fully_addressable


def as_number(array: Any) -> complex | None:
    if array.shape or is_remote(array):
        return None
    number: complex = np.asarray(array).item()  # Three times as fast as `array.item()`.
    return number


def place(array: Any) -> Hashable:
    return array.sharding, array.dtype, array.committed


def stack(scalars: list[Any]) -> Any:
    power_of_two = 1 << (len(scalars) - 1).bit_length()
    with _own_settings(scalars[0].dtype):
        # A Python scalar's array is weakly typed. Each mix of the two sorts would be a new program.
        if len({scalar.weak_type for scalar in scalars}) > 1:
            scalars = [x.astype(x.dtype) if x.weak_type else x for x in scalars]
        return _stack_padded(scalars, power_of_two)


def _stack_padded(arrays: list[Any], length: int) -> Any:
    padding = [arrays[0]] * (length - len(arrays))
    return _stacked(*arrays, *padding)


def copy(array: Any) -> Any:
    with _own_settings(array.dtype):
        return jax.device_put(array, may_alias=False)  # This compiles nothing.


def wait(copies: Sequence[Any]) -> None:
    """JAX's own transfers wait for whatever computes their arrays."""


def read(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    if len(arrays) == 1:
        return [jax.device_get(arrays[0])]  # A transfer guard would refuse `np.asarray`.
    groups = list(grouped(arrays, _signature).values())
    stacks_of_groups = jax.device_get([_as_few(alike) for alike in groups])
    values = {}
    for alike, stacks in zip(groups, stacks_of_groups):
        first = alike[0]
        padded = np.concatenate(stacks, axis=None)
        flat = padded[: len(alike) * first.size]
        for array, row in zip(alike, flat.reshape(len(alike), first.size)):
            values[id(array)] = row.reshape(first.shape)
    return [values[id(array)] for array in arrays]


def _signature(array: Any) -> Hashable:
    """Equal for arrays that one compiled program can take."""
    return place(array), array.shape, array.weak_type


def _as_few(arrays: list[Any]) -> list[Any]:
    """Stack alike arrays on their device, with padding at the end, until few are left."""
    signature = _signature(arrays[0])
    may_compile = signature in _compiled or len(_compiled) < _MOST_PROGRAMS
    is_worth_stacking = len(arrays) > _FEW and 0 < arrays[0].size <= _LARGE
    if not (is_worth_stacking and may_compile):
        return arrays
    _compiled.add(signature)
    with _own_settings(arrays[0].dtype):
        while len(arrays) > _FEW:
            starts = range(0, len(arrays), _PER_STACK)
            arrays = [_stack_padded(arrays[at : at + _PER_STACK], _PER_STACK) for at in starts]
    return arrays
