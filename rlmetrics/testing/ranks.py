"""Run collective code on threads."""

import threading
from collections.abc import Callable
from typing import TypeVar

from rlmetrics._base.checks import check_callable
from rlmetrics.comm.threads import PeerLeftError, ThreadComm

T = TypeVar("T")


def run_ranks(fn: Callable[[ThreadComm], T], size: int) -> list[T]:
    """Run `fn(comm)` on `size` threads with pickled payloads, and return the results in order.

    A rank that ends releases those that wait for it, so its failure is raised at once.

    >>> run_ranks(lambda comm: comm.allgather(comm.rank), 2)
    [[0, 1], [0, 1]]
    """
    check_callable("fn", fn)
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}

    def run(comm: ThreadComm) -> None:
        try:
            results[comm.rank] = fn(comm)
        except BaseException as error:
            errors[comm.rank] = error
        finally:
            comm._meeting.leave(comm.rank)

    threads = [threading.Thread(target=run, args=(c,), daemon=True) for c in ThreadComm.group(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors, key=lambda rank: (isinstance(errors[rank], PeerLeftError), rank))]
    return [results[rank] for rank in range(len(threads))]
