"""What a communicator is, and the one for a single process."""

from typing import Any, Protocol, runtime_checkable

from rlmetrics._base.checks import describe


@runtime_checkable
class Communicator(Protocol):
    """A group of ranks that can exchange picklable objects. An mpi4py communicator is one."""

    @property
    def rank(self) -> int:
        """This member's number, from 0."""

    @property
    def size(self) -> int:
        """The number of members."""

    def allgather(self, obj: Any, /) -> list[Any]:
        """Wait for every rank, and return their objects in rank order."""


class LocalComm:
    """The communicator of one process, which `comm=None` stands for.

    >>> LocalComm().allgather("hello")
    ['hello']
    """

    rank = 0
    size = 1

    def allgather(self, obj: Any) -> list[Any]:
        return [obj]

    def __repr__(self) -> str:
        return "LocalComm()"


def resolve(comm: Communicator | None) -> Communicator:
    """Check a `comm` argument, and replace None with a `LocalComm`."""
    if comm is None:
        return LocalComm()
    if not (hasattr(comm, "allgather") and hasattr(comm, "rank") and hasattr(comm, "size")):
        raise TypeError(
            f"comm must have rank, size and allgather, or be None, got {describe(comm)}. "
            "For torch.distributed, pass TorchComm(group)."
        )
    return comm
