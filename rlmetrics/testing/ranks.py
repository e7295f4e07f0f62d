"""Run collective code on threads."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from rlmetrics._base.checks import check_callable
from rlmetrics.comm.threads import PeerLeftError, ThreadComm

T = TypeVar("T")


def run_ranks(fn: Callable[[ThreadComm], T], size: int) -> list[T]:
    """Run `fn(comm)` on several ranks at once, each a thread of this process.

    Payloads are pickled, as between processes. A rank that ends releases those that wait for it,
    so a rank's error, or a collective call that it skipped, is raised without a time-out. The
    error keeps its type, and from Python 3.11 on has a note that names the rank.

    Args:
        fn: What each rank runs. It gets that rank's communicator.
        size: The number of ranks, at least 1.

    Returns:
        What `fn` returned on each rank, in rank order.

    Raises:
        TypeError: If `fn` is an `async def` or a generator function, whose body would not run.

    >>> run_ranks(lambda comm: comm.allgather(comm.rank), 2)
    [[0, 1], [0, 1]]
    """
    check_callable("fn", fn)
    comms = ThreadComm.group(size)
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}

    def run(comm: ThreadComm) -> None:
        try:
            results[comm.rank] = _call_plainly(fn, comm)
        except BaseException as error:
            errors[comm.rank] = error
        finally:
            comm._meeting.leave(comm.rank)

    threads = [threading.Thread(target=run, args=(comm,), daemon=True) for comm in comms]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        # Blame the lowest rank with an error of its own, or else the lowest that was left waiting.
        causes = [rank for rank, error in errors.items() if not isinstance(error, PeerLeftError)]
        rank = min(causes or errors)
        if sys.version_info >= (3, 11):
            errors[rank].add_note(f"Raised on rank {rank} of {len(comms)}.")
        raise errors[rank]
    return [results[comm.rank] for comm in comms]


def _call_plainly(fn: Callable[..., T], *arguments: object) -> T:
    """Return `fn(*arguments)`, unless that runs no body, so that a test would check nothing."""
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError("fn yields, so calling it runs nothing. Return its result instead.")
    result = fn(*arguments)
    if inspect.iscoroutine(result):
        result.close()  # Otherwise Python would warn that it was never awaited.
        raise TypeError(
            "fn gives a coroutine, as an async def does, so calling it runs nothing. "
            "Pass a plain function, which may call asyncio.run."
        )
    return result
