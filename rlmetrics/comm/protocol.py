"""What a communicator is, and the one for a single process."""

import pickle
from typing import Any, Protocol, runtime_checkable

from rlmetrics._base.checks import describe


@runtime_checkable
class Communicator(Protocol):
    """A group of ranks that can exchange picklable objects. An mpi4py communicator is one.

    >>> class Alone:
    ...     rank, size = 0, 1
    ...     def allgather(self, obj): return [obj]
    >>> isinstance(Alone(), Communicator)
    True
    """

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
    # A raw process group has all three, but as methods.
    rank, size = getattr(comm, "rank", print), getattr(comm, "size", print)
    if not hasattr(comm, "allgather") or callable(rank) or callable(size):
        raise TypeError(
            "comm must have rank, size and allgather, of which only the last is a method, or be "
            f"None, got {describe(comm)}. For torch.distributed, pass TorchComm(group)."
        )
    if getattr(comm, "is_inter", False) is True:
        raise ValueError(
            "comm is an MPI intercommunicator, whose allgather gives the other group's values "
            "only. Pass comm.Merge(), or the communicator of one group."
        )
    return comm


def check_travels(comm: Communicator) -> Communicator:
    """Return `comm` for a pickle, or say what to save in its place."""
    try:
        pickle.dumps(comm)
    except Exception as error:
        raise TypeError(
            f"The communicator {comm!r} cannot be pickled ({error}). Save state_dict() instead, "
            "and load it into a new object."
        ) from error
    return comm
