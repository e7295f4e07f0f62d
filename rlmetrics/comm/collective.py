"""The single allgather behind every collective call, through which ranks fail together."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import TypeVar

from rlmetrics._base.checks import as_list, in_context
from rlmetrics.comm._packing import Devices, pack, unpack
from rlmetrics.comm.protocol import Communicator, LocalComm, resolve

T = TypeVar("T")


def exchange(comm: Communicator | None, call: str, prepare: Callable[[], T]) -> list[T]:
    """Return every rank's `prepare()` in rank order, by exactly one allgather.

    A rank whose `prepare` fails sends the error in place of its payload, so that all ranks raise
    it and none waits.

    Args:
        comm: The ranks to gather from. None means this process alone.
        call: The name of the public call, for errors. All ranks raise if theirs differ.
        prepare: Checks this rank's arguments, and returns its picklable payload.

    Returns:
        One payload for each rank.

    >>> exchange(None, "count", lambda: 3)
    [3]
    """
    comm = resolve(comm)
    if type(comm) is LocalComm:
        return [prepare()]
    own_error = None
    own_body: bytes | Exception
    try:
        own_body = _dumps(prepare())
    except Exception as error:
        own_error = error
        own_body = in_context(f"{call} failed on rank {comm.rank}", error)
    messages = comm.allgather((call, own_body))
    if len(messages) != comm.size:
        raise ValueError(f"comm.allgather gave {len(messages)} items for {comm.size} ranks.")
    _check_same_call(messages)
    for _, body in messages:
        if isinstance(body, Exception):
            # A new one, since a communicator of threads may hand every rank the same object.
            raise type(body)(*body.args) from own_error
    return [pickle.loads(body) for _, body in messages]


def _dumps(payload: object) -> bytes:
    # Left to the communicator, a failure to pickle would strike one rank and strand the others.
    try:
        return pickle.dumps(payload, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(f"what it has to send cannot be pickled: {error}") from error


def _check_same_call(messages: list[object]) -> None:
    calls = [_call_of(message) for message in messages]
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise ValueError(
                f"Rank 0 is in {calls[0]} but rank {rank} is in {call}. "
                "Every rank must make the same collective calls in the same order."
            )


def _call_of(message: object) -> str:
    match message:
        case tuple([str(call), _]):
            return call
        case _:
            return "an allgather outside rlmetrics"


def flatten_lists(lists: Iterable[Iterable[T]]) -> list[T]:
    """Join one level of lists into one list.

    Args:
        lists: Lists, or other iterables such as arrays, which give their rows. A string, a dict
            or a table such as a `DataFrame` is refused, here and in place of an inner list.

    Returns:
        A new list with the items of each, in order.

    >>> flatten_lists([[1, 2], [], [[3]]])
    [1, 2, [3]]
    """
    flat: list[T] = []
    for index, items in enumerate(as_list("lists", lists)):
        flat += as_list(f"lists[{index}]", items)
    return flat


def allgather_flat(items: Iterable[T], comm: Communicator | None = None) -> list[T]:
    """Return every rank's items in one list, in rank order. Collective: one allgather.

    What is sent grows with the items' elements, never with the storage that a tensor is a view of.

    Args:
        items: This rank's picklable items. There may be none. An array or a tensor of shape
            (n, ...) gives its n rows, so one of shape (n,) gives n scalars of its framework.
            A string, a dict or a table such as a `DataFrame` is refused: put it in a list.
        comm: The ranks to gather from. None means this process alone.

    Returns:
        An equal list of copies on every rank, also in one process. A tensor keeps its class, dtype
        and `requires_grad`, but not its graph. One from a GPU arrives on the GPU that this rank's
        own items are on, or else on the CPU. A replicated `DTensor` arrives as a plain tensor.

    >>> from rlmetrics.testing import run_ranks
    >>> returns = [[1, 2], [], [3]]
    >>> run_ranks(lambda comm: allgather_flat(returns[comm.rank], comm), 3)
    [[1, 2, 3], [1, 2, 3], [1, 2, 3]]
    """
    devices: Devices = {}
    ranks = exchange(comm, "allgather_flat", lambda: pack(items, devices))
    return [item for data in ranks for item in unpack(data, devices)]
