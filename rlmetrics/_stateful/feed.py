"""All that a `Logger` knows of its `Metrics`."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from rlmetrics.comm.protocol import Communicator

T = TypeVar("T")

# Takes the results, the count of NaN for each name, and every rank's note.
Finish = Callable[[dict[Any, Any], dict[str, int], list[Any]], T]


class Box(Generic[T]):
    """Holds one value, so that it can be replaced in the very step that changes a `Metrics`."""

    def __init__(self, value: T) -> None:
        self.value = value


class Reduce(Protocol):
    def __call__(self, name: str, note: Callable[[], Any], finish: Finish[T], box: Box[T]) -> None:
        """Reduce as the collective call `name`, with each rank's `note()` in the same allgather.

        Either the interval ends and `box` gets what `finish` returns, or neither happens.
        """


class LinkedState(dict[str, Any]):
    """A saved state. `Metrics.load_state_dict` loads it and puts `value` in `box`, as one step."""

    def __init__(self, state: Mapping[str, Any], box: Box[T], value: T) -> None:
        super().__init__(state)
        self.box = box
        self.value = value


class Feed(NamedTuple):
    """What `Metrics._feed` hands to a `Logger`."""

    comm: Communicator
    has_comm: bool  # False if the user gave None.
    clock: Callable[[], float]
    reduce: Reduce
    refuse_nesting: Callable[[], object]  # Raises if this thread is inside the Metrics.
