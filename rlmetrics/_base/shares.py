"""The part of a value that this rank has to count, in pieces that may still be on a device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.adapter import Region, Sharding, whole
from rlmetrics._base.arrays import (
    NUMBER_TYPES,
    Array,
    as_array,
    check_ragged,
    join,
    paste,
    sharding_of,
)
from rlmetrics._base.frameworks import framework_of, is_remote
from rlmetrics.comm.protocol import Communicator

_AT_HAND = NUMBER_TYPES | {np.ndarray, str, type(None)}


class Share(NamedTuple):
    shape: tuple[int, ...]  # That of the whole value.
    pieces: list[tuple[Region, Any]]

    def rows(self) -> list[Region]:
        """The stretches of whole rows that the pieces lie in, in order."""
        spans: list[tuple[int, int]] = []
        for start, stop in sorted(region[0] for region, _ in self.pieces if region):
            if spans and start <= spans[-1][1]:
                start, stop = spans[-1][0], max(stop, spans.pop()[1])
            spans.append((start, stop))
        return [(span, *whole(self.shape[1:])) for span in spans] if self.shape else [()]

    def covers(self, region: Region) -> bool:
        held = sum(_overlap(region, at) for at, _ in self.pieces)
        return held == _overlap(region, region)

    def under(self, region: Region) -> Region:
        """The part of this weight that broadcasts to `region` of a leaf."""
        return tuple((0, 1) if size == 1 else span for size, span in zip(self.shape, region))

    def read(self) -> "Share":
        return Share(self.shape, [(at, as_array("A shard", piece)) for at, piece in self.pieces])

    def gathered(self) -> tuple[Array, Array]:
        """The rows that the pieces lie in, and which of their elements are this rank's."""
        if not self.pieces:
            return np.empty((0, *self.shape[1:])), np.empty((0, *self.shape[1:]), bool)
        blocks = [paste(self.pieces, region) for region in self.rows()]
        if len(blocks) == 1:
            return blocks[0]
        return join([values for values, _ in blocks]), np.concatenate([own for _, own in blocks])


def _overlap(one: Region, other: Region) -> int:
    return math.prod(max(min(b, d) - max(a, c), 0) for (a, b), (c, d) in zip(one, other))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range)


def any_away(values: Sequence[Any], depth: int = 0) -> bool:
    """Whether any value is an array that is away, or a list with one."""
    kinds = set(map(type, values))
    if kinds <= _AT_HAND:
        return False
    if any(map(framework_of, kinds)) and any(map(is_remote, values)):
        return True
    lists = filter(_is_list, values) if any(issubclass(kind, Sequence) for kind in kinds) else ()
    return depth < 4 and any(any_away(items, depth + 1) for items in lists)


def share_of(what: str, value: Any, comm: Communicator | None, depth: int = 0) -> Share:
    """Check `value`, and read no framework's array. With no `comm`, take all that is held here."""
    if _is_list(value) and any_away(value, depth):
        items = [share_of(what, math.nan if v is None else v, comm, depth + 1) for v in value]
        check_ragged(what, [item.shape for item in items])
        pieces = [(((i, i + 1), *at), x) for i, item in enumerate(items) for at, x in item.pieces]
        return Share((len(items), *items[0].shape), pieces)
    if framework_of(type(value)) is None:
        value, sharding = as_array(what, value), None
    else:
        sharding = sharding_of(what, value)
    shape = tuple(value.shape)
    if sharding is None:
        return Share(shape, [(whole(shape), value)])
    own = sharding.local if comm is None else _own_regions(what, sharding, comm)
    return Share(shape, [(at, sharding.local[at]) for at in sorted(own) if _overlap(at, at)])


def _own_regions(what: str, sharding: Sharding, comm: Communicator) -> list[Region]:
    """The shards for which this is the lowest rank of `comm` that holds them."""
    holders, process, rank = sharding.holders, sharding.process, comm.rank
    if set().union(*holders.values()) == {process}:  # No other process knows of this array.
        return [*holders]
    members = [process] if comm.size == 1 else getattr(comm, "_processes", lambda _: None)(sharding)
    if members is None and comm.size == sharding.processes:
        members, rank = range(comm.size), process  # Any order will do, if all ranks use it.
    elif members is None and len(holders) == 1:
        members = [process]
    elif members is None:
        raise ValueError(
            f"{what} is sharded over processes, and {comm!r} cannot tell which of them its ranks "
            "are. Use TorchComm(group) or JaxComm(), or pass each rank's own shard."
        )
    own = []
    for region, group in holders.items():
        lowest = next((index for index, member in enumerate(members) if member in group), None)
        if lowest is None and _overlap(region, region):
            raise ValueError(
                f"{what} has a shard that only the processes {sorted(group)} hold, and none of "
                "them is in the communicator. Use one that has them, or pass each rank's own shard."
            )
        own += [region] * (lowest == rank)
    return own


def own_part(what: str, value: Any, comm: Communicator, whole_axes: int = 0) -> Array:
    """`as_array`, but of a global array only what this rank counts, with the last axes whole."""
    if type(value) is np.ndarray or not any_away([value]):
        return as_array(what, value)
    share = share_of(what, value, comm).read()
    values, own = share.gathered()
    if values.shape == share.shape and own.all():
        return values
    tail = share.shape[max(len(share.shape) - whole_axes, 0) :]
    own = own.reshape(-1, math.prod(tail)) if own.size else np.empty((0, 1), bool)
    if (own.any(axis=1) != own.all(axis=1)).any() or values.size % max(math.prod(tail), 1):
        raise ValueError(
            f"{what} is sharded along its features, so no rank has whole observations. "
            "Shard it along the batch only."
        )
    return values.reshape(len(own), *tail)[own.all(axis=1)]
