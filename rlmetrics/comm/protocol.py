"""What a communicator is, and the one for a single process."""

from __future__ import annotations

import pickle
from typing import Any, Protocol, runtime_checkable

from rlmetrics._base.checks import describe


@runtime_checkable
class Communicator(Protocol):
    """A group of ranks that can exchange picklable objects. An mpi4py communicator is one.

    Any object with these three members will do. `rlmetrics.testing.check_communicator` tests it.

    >>> class Alone:
    ...     rank = 0
    ...     size = 1
    ...     def allgather(self, obj):
    ...         return [obj]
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
        """Wait for every rank, and return their objects.

        Args:
            obj: This rank's object, which can be pickled. Sizes may differ between ranks.

        Returns:
            One object for each rank, in rank order.

        >>> comm: Communicator = LocalComm()
        >>> comm.allgather({"steps": 5})
        [{'steps': 5}]
        """


class LocalComm:
    """The communicator of one process, which `comm=None` stands for.

    Attributes:
        rank: Always 0.
        size: Always 1.

    >>> from rlmetrics import nanmean
    >>> nanmean([1, 4], LocalComm())
    2.5
    """

    rank = 0
    size = 1

    def allgather(self, obj: Any) -> list[Any]:
        """Return the only rank's object.

        Args:
            obj: Any object. It is not copied.

        Returns:
            A list that holds `obj`.

        >>> LocalComm().allgather("hello")
        ['hello']
        """
        return [obj]

    def __repr__(self) -> str:
        return "LocalComm()"


def resolve(comm: Communicator | None) -> Communicator:
    """Check a `comm` argument.

    Args:
        comm: What the user passed.

    Returns:
        `comm` itself, or a `LocalComm` for None.

    >>> resolve(None)
    LocalComm()
    """
    if comm is None:
        return LocalComm()
    if not _is_communicator(comm):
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


def _is_communicator(comm: object) -> bool:
    if not (hasattr(comm, "rank") and hasattr(comm, "size") and hasattr(comm, "allgather")):
        return False
    # A raw torch process group has all three, but as methods.
    return not (callable(comm.rank) or callable(comm.size))


def check_travels(comm: Communicator) -> Communicator:
    """Check that a communicator can go into a pickle, or say what to save in its place.

    Args:
        comm: The communicator of an object that is being pickled.

    Returns:
        `comm` itself.

    >>> check_travels(LocalComm())
    LocalComm()
    """
    try:
        pickle.dumps(comm)
    except Exception as error:
        raise TypeError(
            f"The communicator {comm!r} cannot be pickled ({error}). Save state_dict() instead, "
            "and load it into a new object."
        ) from error
    return comm
