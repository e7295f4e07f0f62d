"""What a communicator is, and the one for a single process."""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any, Protocol, runtime_checkable

from rlmetrics._base.checks import describe

_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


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


def refuse_under_launcher(owner: str) -> None:
    """Raise if this process is one of several.

    Args:
        owner: The name of the class that has been given no communicator.

    >>> refuse_under_launcher("Logger")
    """
    sizes = {variable: os.environ.get(variable) for variable in _WORLD_SIZES}
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        sizes["torch.distributed.get_world_size()"] = distributed.get_world_size()
    # To call it would start JAX's back end, after which the processes could not connect.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    sizes["JAX's process_count()"] = getattr(state, "num_processes", None)
    for source, size in sizes.items():
        if str(size).isdecimal() and int(str(size)) > 1:
            raise ValueError(
                f"This process is one of several ({source}={size}), but its {owner} has no "
                "communicator, so each rank would act as if it were the only one. Pass the ranks' "
                "communicator as comm, or comm=LocalComm() if this process is meant to work alone."
            )


def check_travels(comm: Communicator) -> None:
    """Check that a communicator can go into a pickle, or say what to save in its place.

    Args:
        comm: The communicator of an object that is being pickled.

    >>> check_travels(LocalComm())
    """
    try:
        pickle.dumps(comm)
    except Exception as error:
        raise TypeError(
            f"The communicator {comm!r} cannot be pickled ({error}). Save state_dict() instead, "
            "and load it into a new object."
        ) from error
