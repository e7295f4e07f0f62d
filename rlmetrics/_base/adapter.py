"""The contract behind which each array framework stands: `torch_tensors` and `jax_arrays`."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

T = TypeVar("T")
K = TypeVar("K")

Region = tuple[range, ...]  # A rectangular part of an array: its indices along each axis.


def slices_of(region: Region) -> tuple[slice, ...]:
    """The index of a region in its whole array."""
    return tuple(slice(span.start, span.stop) for span in region)


class Sharding(NamedTuple):
    """Where the parts of a global array are."""

    holders: dict[Region, frozenset[int]]  # The processes that have each shard.
    local: dict[Region, Any]  # The shards that this process has.
    process: int  # This one, as the framework numbers them.
    processes: int  # How many there are.
    framework: str  # "torch" or "jax".


class Framework(Protocol):
    """Each function takes the framework's own arrays. Only `wait` and `read` wait for a device."""

    def sharding(self, array: Any) -> Sharding | None:
        """None unless it is a global array.

        Raise `TypeError` if it cannot be read. The caller puts its name before the message.
        """

    def is_remote(self, array: Any) -> bool:
        """Whether it is global, on a device, or not yet computed."""

    def as_number(self, array: Any) -> complex | None:
        """The value of a scalar that is not remote, or else None. It takes no subclass."""

    def place(self, array: Any) -> Hashable:
        """Equal for arrays that can be stacked on their device."""

    def stack(self, scalars: list[Any]) -> Any:
        """A new array of a few scalars with one `place`. It may have padding at its end."""

    def copy(self, array: Any) -> Any:
        """A new array on the same device, with no autograd graph."""

    def wait(self, copies: Sequence[Any]) -> None:
        """Make sure that `read` sees these copies finished, even if another thread made them."""

    def read(self, arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
        """The values of local arrays, by as few transfers as can be. They may share memory."""


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items under their keys, both in the order given."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
