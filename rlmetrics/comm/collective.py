"""The single allgather behind every collective call, through which ranks fail together."""

import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rlmetrics._base.checks import as_list, in_context
from rlmetrics.comm.protocol import Communicator, LocalComm, resolve

T = TypeVar("T")


def exchange(comm: Communicator | None, call: str, prepare: Callable[[], T]) -> list[T]:
    """Return every rank's `prepare()` in rank order, by exactly one allgather.

    A rank whose `prepare` fails sends the error in place of its payload, so that all ranks raise
    it and none waits. All ranks raise too if their `call` differs.
    """
    comm = resolve(comm)
    if type(comm) is LocalComm:
        return [prepare()]
    cause = None
    body: bytes | Exception
    try:
        body = _dumps(prepare())
    except Exception as error:
        cause = error
        body = in_context(f"{call} failed on rank {comm.rank}", error)
    messages = comm.allgather((call, body))
    if len(messages) != comm.size:
        raise ValueError(f"comm.allgather gave {len(messages)} items for {comm.size} ranks.")
    calls = [_call_of(message) for message in messages]
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise ValueError(
                f"Rank 0 is in {calls[0]} but rank {rank} is in {other}. "
                "Every rank must make the same collective calls in the same order."
            )
    for _, body in messages:
        if isinstance(body, Exception):
            raise type(body)(*body.args) from cause
    return [pickle.loads(body) for _, body in messages]


def _dumps(payload: object) -> bytes:
    # Left to the communicator, a failure to pickle would strike one rank and strand the others.
    try:
        return pickle.dumps(payload, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(f"what it has to send cannot be pickled: {error}") from error


def _call_of(message: Any) -> str:
    ours = type(message) is tuple and len(message) == 2 and isinstance(message[0], str)
    return message[0] if ours else "an allgather outside rlmetrics"


def flatten_lists(lists: Iterable[Iterable[T]]) -> list[T]:
    """Join one level of lists into one list.

    >>> flatten_lists([[1, 2], [], [[3]]])
    [1, 2, [3]]
    """
    flat: list[T] = []
    for index, items in enumerate(as_list("lists", lists)):
        flat += as_list(f"lists[{index}]", items)
    return flat


def allgather_flat(items: Iterable[T], comm: Communicator | None = None) -> list[T]:
    """Return every rank's items in one list, in rank order. Collective: one allgather.

    >>> allgather_flat([1, 2])
    [1, 2]
    """
    return flatten_lists(exchange(comm, "allgather_flat", lambda: as_list("items", items)))
