"""The contract behind which each array framework stands. None of them is imported here."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

T = TypeVar("T")

Region = tuple[tuple[int, int], ...]  # A start and a stop for each axis.


def whole(shape: Sequence[int]) -> Region:
    return tuple((0, size) for size in shape)


class Sharding(NamedTuple):
    """Where the parts of a global array are."""

    holders: dict[Region, frozenset[int]]  # The processes that have each shard.
    local: dict[Region, Any]
    process: int
    processes: int
    framework: str


class Framework(Protocol):
    """Each function takes the framework's own arrays. Only `read` may wait for a device."""

    def check(self, array: Any) -> None:
        """Raise `TypeError`, with words that follow the array's name, if it cannot be read."""

    def sharding(self, array: Any) -> Sharding | None:
        """None unless it is a global array. Raise `TypeError` as `check` does."""

    def is_away(self, array: Any) -> bool:
        """Whether it is global, on a device, or not yet computed."""

    def scalars(self, arrays: Iterable[Any]) -> Iterable[Any]:
        """Arrays of one element, as numbers. Raise `TypeError` if one is away."""

    def place(self, array: Any) -> Hashable:
        """Equal for arrays that can be stacked on their device."""

    def stack(self, scalars: list[Any]) -> Any:
        """A new array that starts with these, which are few and have one place."""

    def copy(self, array: Any) -> Any:
        """A new array on the same device, with no autograd graph."""

    def read(self, arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
        """The values of local arrays, by as few transfers as can be. They may share memory."""


def _find(kind: type) -> Framework | None:
    """A value of a framework's type exists only once its owner has imported that framework."""
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        from rlmetrics._base import torch_tensors

        return torch_tensors
    if kind.__name__ == "ArrayImpl" and "jax" in sys.modules:
        from rlmetrics._base import jax_arrays

        return jax_arrays
    return None


framework_of: Callable[[type], Framework | None] = functools.lru_cache(maxsize=256)(_find)


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def is_away(value: Any) -> bool:
    framework = framework_of(type(value))
    return framework is not None and framework.is_away(value)
