"""All that a `Logger` knows of its `Metrics`."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from rlmetrics.comm.protocol import Communicator

T = TypeVar("T")

# Takes the results, the count of NaN for each name, and every rank's note.
Finish = Callable[[dict[Any, Any], dict[str, int], list[Any]], T]


class Box(Generic[T]):
    """Holds one value, so that it can be replaced in the very step that ends an interval."""

    def __init__(self, value: T) -> None:
        self.value = value


class Reduce(Protocol):
    def __call__(self, call: str, note: Callable[[], Any], finish: Finish[T], box: Box[T]) -> None:
        """Reduce under the name `call`, with each rank's `note()` in the same allgather.

        Either the interval ends and `box` gets what `finish` returns, or neither happens.
        """


class Feed(NamedTuple):
    comm: Communicator
    has_comm: bool  # False if the user gave None.
    clock: Callable[[], float]
    reduce: Reduce
    check_unheld: Callable[[], object]  # Raises RuntimeError if this thread is inside the Metrics.
