"""Values that cannot be read at once: those on a device, and arrays spread over processes.

`locate` checks a value and finds this rank's shards of it, without reading anything. `hold` may
then copy them where they are, `fetch` brings them to the host, and `own_values` joins them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlmetrics._base.adapter import Region, Sharding, grouped
from rlmetrics._base.arrays import (
    NUMBER_TYPES,
    Array,
    Shape,
    as_array,
    check_list_depth,
    check_not_ragged,
    framework_of,
    none_as_nan,
    sharding_of,
)
from rlmetrics._base.weights import Weight, Weights, check_weight, check_weight_shape

_LONGEST_STACK = 64  # A longer stack of scalars would take JAX long to compile.


class Ranks(Protocol):
    """What this module needs of a communicator."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...


@dataclasses.dataclass(slots=True)
class Shard:
    """The values in one region of a larger array."""

    region: Region
    array: Any
    index: int | None = None  # For a scalar that is held in a stack of them: its place there.


class LocalShards(NamedTuple):
    """The shards of a value that this rank counts. Of a global array, that may be none."""

    shape: Shape  # That of the whole value.
    shards: list[Shard]

    def covers(self, region: Region) -> bool:
        covered = sum(_size_of(_overlap(region, shard.region)) for shard in self.shards)
        return covered == _size_of(region)

    def is_whole(self) -> bool:
        return sum(_size_of(shard.region) for shard in self.shards) == math.prod(self.shape)

    def has_whole_rows(self) -> bool:
        row = _whole(self.shape[1:])
        return self.is_whole() or all(self.covers((each.region[0], *row)) for each in self.shards)


def _whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def _shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def _size_of(region: Region) -> int:
    return math.prod(map(len, region))


def _overlap(one: Region, other: Region) -> Region:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other))


def as_shards(array: Any) -> LocalShards:
    """One whole array as a single shard. `LocalShards` stay as they are."""
    if isinstance(array, LocalShards):
        return array
    shape = tuple(array.shape)
    return LocalShards(shape, [Shard(_whole(shape), array)])


def locate(what: str, value: Any, comm: Ranks | None, depth: int = 0) -> Array | LocalShards:
    """Check `value`, and return it as an array if that takes no waiting, or else as shards.

    With no `comm`, they are all that this process holds. `what` and `depth` are as for
    `as_array`.
    """
    if type(value) is np.ndarray or not _is_remote(what, value, depth):
        return as_array(what, value)
    framework = framework_of(type(value))
    if framework is None:
        items = [as_shards(locate(what, none_as_nan(item), comm, depth + 1)) for item in value]
        return _stacked(what, items)
    sharding = sharding_of(what, value, framework)
    if sharding is None:
        return as_shards(value)
    regions = sharding.local if comm is None else _own_regions(what, sharding, comm)
    shards = [Shard(region, sharding.local[region]) for region in regions if _size_of(region)]
    return LocalShards(tuple(value.shape), shards)


def _is_remote(what: str, value: Any, depth: int) -> bool:
    """Whether `value` is a remote array, or a list with one."""
    if framework := framework_of(type(value)):
        return framework.is_remote(value)
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray | range):
        return False
    if NUMBER_TYPES.issuperset(map(type, value)):
        return False
    check_list_depth(what, depth)
    return any(_is_remote(what, item, depth + 1) for item in value)


def _stacked(what: str, items: list[LocalShards]) -> LocalShards:
    check_not_ragged(what, [item.shape for item in items])
    shards = [
        Shard((range(row, row + 1), *shard.region), shard.array)
        for row, item in enumerate(items)
        for shard in item.shards
    ]
    return LocalShards((len(items), *items[0].shape), shards)


def _own_regions(what: str, sharding: Sharding, comm: Ranks) -> list[Region]:
    """The shards for which this is the lowest rank of `comm` that holds them."""
    if all(holders == {sharding.process} for holders in sharding.holders.values()):
        return list(sharding.holders)  # No other process knows of this array.
    processes, own_index = _processes_in_order(what, sharding, comm)
    own = []
    for region, holders in sharding.holders.items():
        indices = [index for index, process in enumerate(processes) if process in holders]
        if not indices and _size_of(region):
            raise ValueError(
                f"{what} has a shard that only the processes {sorted(holders)} hold, and none of "
                "them is in the communicator. Use one that has them, or pass each rank's own shard."
            )
        if indices[:1] == [own_index]:
            own.append(region)
    return own


def _processes_in_order(what: str, sharding: Sharding, comm: Ranks) -> tuple[Sequence[int], int]:
    """The process of each rank, and this rank's index in that list."""
    # Our own communicators may know which process each of their ranks is.
    if hasattr(comm, "_processes") and (processes := comm._processes(sharding)):
        return processes, comm.rank
    if comm.size == sharding.processes:
        return range(comm.size), sharding.process  # Any order will do, if all ranks use it.
    if comm.size == 1 or len(sharding.holders) == 1:
        # With several ranks it is replicated. Each lists one holder, so only rank 0 counts it.
        return [sharding.process], comm.rank
    raise ValueError(
        f"{what} is sharded over processes, and {comm!r} cannot tell which of them its ranks "
        "are. Use TorchComm(group) or JaxComm(), or pass each rank's own shard."
    )


def locate_weight(weight: Any) -> Weight | LocalShards:
    """Check as much of a weight as can be read without waiting."""
    if weight is None:
        return None
    located = weight if type(weight) in NUMBER_TYPES else locate("weight", weight, None)
    return located if isinstance(located, LocalShards) else check_weight(located)


def check_weight_fits(
    what: str, located: Array | LocalShards, weight: Weight | LocalShards
) -> None:
    """Raise unless this rank has a weight for each of its values."""
    if weight is None or isinstance(weight, float) or weight.shape == ():
        return
    check_weight_shape(what, located.shape, weight.shape)
    if isinstance(weight, LocalShards):
        regions = [_region_of_weight(weight, shard.region) for shard in as_shards(located).shards]
        if not all(map(weight.covers, regions)):
            raise ValueError(
                f"Another process holds the weights for this one's part of {what}. "
                "Shard weight as the values are sharded, or replicate it."
            )


def _region_of_weight(weight: LocalShards, region: Region) -> Region:
    """The part of `weight` that broadcasts to `region` of the values."""
    return tuple(range(1) if size == 1 else span for size, span in zip(weight.shape, region))


def hold(shards: Sequence[Shard]) -> None:
    """Give each shard a copy of its array, so that the owner may change or donate the original.

    It waits for no device. Scalars in one place are copied by one operation.
    """
    copies: dict[int, Any] = {}  # By `id`: a copy, and for a scalar its place in that.
    scalars: dict[Any, list[Any]] = {}
    for array in {id(shard.array): shard.array for shard in shards}.values():
        framework = framework_of(type(array))
        if framework is None:
            copies[id(array)] = array.copy(), None
        elif array.shape:
            copies[id(array)] = framework.copy(array), None
        else:
            scalars.setdefault((framework, framework.place(array)), []).append(array)
    for (framework, _), alike in scalars.items():
        for start in range(0, len(alike), _LONGEST_STACK):
            few = alike[start : start + _LONGEST_STACK]
            stack = framework.stack(few)
            copies |= {id(scalar): (stack, index) for index, scalar in enumerate(few)}
    for shard in shards:
        shard.array, shard.index = copies[id(shard.array)]


def fetch(shards: Sequence[Shard], *, are_held: bool = False) -> None:
    """Give each shard its values as a numpy array, by a few transfers for all of them."""
    for framework, alike in grouped(shards, lambda shard: framework_of(type(shard.array))).items():
        if framework is None:
            continue
        sources = {id(shard.array): shard.array for shard in alike}
        if are_held:
            framework.wait(list(sources.values()))
        on_host = dict(zip(sources, framework.read(list(sources.values()))))
        for shard in alike:
            array = as_array("An array", on_host[id(shard.array)])
            shard.array = array if shard.index is None else array[shard.index, ...]


def paste(local: LocalShards, region: Region | None = None) -> Array:
    """What fetched shards have of `region`, by default of the whole value, with 0 elsewhere."""
    if region is None:
        region = _whole(local.shape)
    if len(local.shards) == 1 and local.shards[0].region == region:
        return np.reshape(local.shards[0].array, _shape_of(region))
    dtypes = {shard.array.dtype for shard in local.shards} or {float}
    pasted = np.zeros(_shape_of(region), np.result_type(*dtypes))
    for shard in local.shards:
        common = _overlap(shard.region, region)
        if _size_of(common):
            source = shard.array.reshape(_shape_of(shard.region))
            pasted[_index(common, region)] = source[_index(common, shard.region)]
    return pasted


def _index(part: Region, outer: Region) -> tuple[slice, ...]:
    """Where `part` is in an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, outer))


def own_values(local: LocalShards, weight: Weight | LocalShards) -> tuple[Array, Weight]:
    """The rows that fetched shards lie in, and a weight that is 0 outside them."""
    if isinstance(weight, LocalShards) and (weight.is_whole() or not weight.shape):
        weight = check_weight(paste(weight))  # A number that only other ranks hold is 0 here.
    if local.is_whole() and not isinstance(weight, LocalShards):
        return paste(local), weight
    if not local.shards:
        return np.empty((0, *local.shape[1:])), None
    rows = sorted({row for shard in local.shards for row in shard.region[0]})
    region = range(rows[0], rows[-1] + 1), *_whole(local.shape[1:])
    ones = [Shard(shard.region, np.ones(shard.array.shape, bool)) for shard in local.shards]
    weights = paste(LocalShards(local.shape, ones), region)
    if isinstance(weight, float):  # The elements of all ranks share it.
        weights = weights * (weight / math.prod(local.shape))
    elif weight is not None:
        given = as_shards(weight.array if isinstance(weight, Weights) else weight)
        weights = weights * paste(given, _region_of_weight(given, region))
    own = np.subtract(rows, rows[0])
    return paste(local, region)[own], check_weight(weights[own])


def read_own_values(what: str, value: Any, weight: Any, comm: Ranks) -> tuple[Array, Weight]:
    """Check and read the values that this rank counts, with their weight. It waits for a device."""
    weight = locate_weight(weight)
    local = as_shards(locate(what, value, comm))
    check_weight_fits(what, local, weight)
    fetch(local.shards + weight.shards if isinstance(weight, LocalShards) else local.shards)
    return own_values(local, weight)


def own_part(what: str, value: Any, comm: Ranks, whole_axes: int = 0) -> Array:
    """`as_array`, but of a global array only what this rank counts, with the last axes whole."""
    if type(value) is np.ndarray:
        return as_array(what, value)
    values, mask = read_own_values(what, value, None, comm)
    if not isinstance(mask, Weights):
        return values
    item_shape = tuple(value.shape)[values.ndim - whole_axes :]
    if values.size % math.prod(item_shape) == 0:
        is_own = mask.array.reshape(-1, math.prod(item_shape))
        if (is_own == is_own[:, :1]).all():
            return values.reshape(-1, *item_shape)[is_own[:, 0]]
    raise ValueError(
        f"{what} is sharded along its features, so no rank has whole observations. "
        "Shard it along the batch only."
    )
