"""Find the part of a value that this rank has to count, without reading anything from a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from rlmetrics._base.adapter import Sharding
from rlmetrics._base.arrays import (
    NUMBER_TYPES,
    Shape,
    as_array,
    check_list_depth,
    check_not_ragged,
    none_as_nan,
    sharding_of,
)
from rlmetrics._base.frameworks import framework_of
from rlmetrics._base.regions import Piece, Region, overlap, size_of, whole


class Ranks(Protocol):
    """What this tier needs of a communicator."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...


@runtime_checkable
class _KnowsProcesses(Protocol):
    """A communicator that can tell which process each of its ranks is, as our own can."""

    def _processes(self, sharding: Sharding) -> Sequence[int] | None:
        """Each rank's process, as `sharding` numbers them, or None if that is not known."""


class Share(NamedTuple):
    """This rank's pieces of a global array, or of a list of arrays that are on a device."""

    shape: Shape  # That of the whole value.
    pieces: list[Piece]

    def map(self, change: Callable[[Any], Any]) -> "Share":
        """The share with `change` applied to the array of each piece."""
        return Share(self.shape, [Piece(region, change(array)) for region, array in self.pieces])

    def covers(self, region: Region) -> bool:
        covered = sum(size_of(overlap(region, piece.region)) for piece in self.pieces)
        return covered == size_of(region)

    def row_regions(self) -> list[Region]:
        """The stretches of whole rows that the pieces lie in, in order."""
        if not self.shape:
            return [()]
        spans: list[tuple[int, int]] = []
        for start, stop in sorted(piece.region[0] for piece in self.pieces):
            if spans and start <= spans[-1][1]:
                last_start, last_stop = spans.pop()
                spans.append((last_start, max(stop, last_stop)))
            else:
                spans.append((start, stop))
        return [(span, *whole(self.shape[1:])) for span in spans]


def as_share(located: Any) -> Share:
    """What `locate` gave, as a share even if it is one whole array."""
    if isinstance(located, Share):
        return located
    shape = tuple(located.shape)
    return Share(shape, [Piece(whole(shape), located)])


def has_remote_array(what: str, value: Any, depth: int = 0) -> bool:
    """Whether `value` is a remote array, or a list with one."""
    if framework := framework_of(type(value)):
        return framework.is_remote(value)
    if not _is_list(value) or NUMBER_TYPES.issuperset(map(type, value)):
        return False
    check_list_depth(what, depth)
    return any(has_remote_array(what, item, depth + 1) for item in value)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range)


def locate(what: str, value: Any, comm: Ranks | None, depth: int = 0) -> Any:
    """Check `value`, and return it as one local array or else as this rank's `Share`.

    With no `comm`, the share has all that this process holds.
    """
    framework = framework_of(type(value))
    if framework is None:
        if has_remote_array(what, value, depth):
            return _share_of_list(what, value, comm, depth)
        return as_array(what, value)
    sharding = sharding_of(what, value, framework)
    if sharding is None:
        return value
    regions = list(sharding.local) if comm is None else _own_regions(what, sharding, comm)
    pieces = [
        Piece(region, sharding.local[region]) for region in sorted(regions) if size_of(region)
    ]
    return Share(tuple(value.shape), pieces)


def _share_of_list(what: str, items: Sequence[Any], comm: Ranks | None, depth: int) -> Share:
    check_list_depth(what, depth)
    shares = [as_share(locate(what, none_as_nan(item), comm, depth + 1)) for item in items]
    check_not_ragged(what, [share.shape for share in shares])
    pieces = []
    for row, share in enumerate(shares):
        pieces += [Piece(((row, row + 1), *region), array) for region, array in share.pieces]
    return Share((len(shares), *shares[0].shape), pieces)


def _own_regions(what: str, sharding: Sharding, comm: Ranks) -> list[Region]:
    """The shards for which this is the lowest rank of `comm` that holds them."""
    if all(holders == {sharding.process} for holders in sharding.holders.values()):
        return list(sharding.holders)  # No other process knows of this array.
    processes, own_index = _processes_in_order(what, sharding, comm)
    own = []
    for region, holders in sharding.holders.items():
        indices = [index for index, process in enumerate(processes) if process in holders]
        if not indices and size_of(region):
            raise ValueError(
                f"{what} has a shard that only the processes {sorted(holders)} hold, and none of "
                "them is in the communicator. Use one that has them, or pass each rank's own shard."
            )
        if indices and indices[0] == own_index:
            own.append(region)
    return own


def _processes_in_order(what: str, sharding: Sharding, comm: Ranks) -> tuple[Sequence[int], int]:
    """The process of each rank, and this rank's index in that list."""
    if comm.size == 1:
        return [sharding.process], comm.rank
    if isinstance(comm, _KnowsProcesses):
        processes = comm._processes(sharding)
        if processes is not None:
            return processes, comm.rank
    if comm.size == sharding.processes:
        return range(comm.size), sharding.process  # Any order will do, if all ranks use it.
    if len(sharding.holders) == 1:
        # It is replicated. Each rank lists one holder, at index 0, so only rank 0 counts it.
        return [sharding.process], comm.rank
    raise ValueError(
        f"{what} is sharded over processes, and {comm!r} cannot tell which of them its ranks "
        "are. Use TorchComm(group) or JaxComm(), or pass each rank's own shard."
    )
