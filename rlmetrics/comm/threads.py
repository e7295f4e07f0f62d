"""A communicator for threads of one process."""

from __future__ import annotations

import pickle
import threading
from typing import Any

from rlmetrics._base.adapter import Sharding
from rlmetrics._base.checks import real_number, whole_number


class PeerLeftError(RuntimeError):
    """A rank has ended, so the allgather that this one waits in can never finish."""


class _Meeting:
    """What the ranks of one group share: a barrier that also hands round their payloads."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._changed = threading.Condition()
        # By rank. Each allgather has a dict of its own, as a quick rank may be in the next already.
        self._payloads: dict[int, bytes] = {}
        self._ended_ranks: list[int] = []

    def meet(self, rank: int, payload: bytes) -> dict[int, bytes]:
        """Wait for every rank, and return their payloads."""
        with self._changed:
            payloads = self._payloads
            if rank in payloads:
                raise RuntimeError(f"Two threads are using rank {rank}'s ThreadComm at once.")
            payloads[rank] = payload
            if len(payloads) == self.size:
                self._payloads = {}
                self._changed.notify_all()
            try:
                self._changed.wait_for(
                    lambda: len(payloads) == self.size or self._ended_ranks, self._timeout
                )
            finally:
                missing = [peer for peer in range(self.size) if peer not in payloads]
                if missing:  # Withdraw, so that the group can try again.
                    del payloads[rank]
        if not missing:
            return payloads
        if self._ended_ranks:
            raise PeerLeftError(
                f"Rank {self._ended_ranks[0]} ended while rank {rank} waits for it."
            )
        raise TimeoutError(
            f"Rank {rank} waited {self._timeout:g} s in allgather for ranks {missing}."
        )

    def leave(self, rank: int) -> None:
        """For `run_ranks`: say that a rank has ended, and so release those that wait for it."""
        with self._changed:
            self._ended_ranks.append(rank)
            self._changed.notify_all()


class ThreadComm:
    """One thread's end of a group made by `ThreadComm.group`.

    Payloads are pickled, as between processes, so no two ranks share an object.

    Attributes:
        rank: This thread's number in the group, from 0.
        size: The number of threads in the group.

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> from rlmetrics import nanmean
    >>> losses = [[1, 1, 1], [5]]
    >>> with ThreadPoolExecutor(2) as pool:
    ...     list(pool.map(nanmean, losses, ThreadComm.group(2)))
    [2.0, 2.0]
    """

    def __init__(self, _meeting: _Meeting, _rank: int) -> None:
        self._meeting = _meeting
        self.rank = _rank
        self.size = _meeting.size

    @classmethod
    def group(cls, size: int, timeout: float = 60) -> list[ThreadComm]:
        """Make the communicators of one group.

        Args:
            size: The number of ranks, at least 1.
            timeout: The seconds that a rank waits for the others before it raises `TimeoutError`.

        Returns:
            One communicator for each thread, in rank order.

        >>> ThreadComm.group(2)
        [ThreadComm(rank=0, size=2), ThreadComm(rank=1, size=2)]
        """
        meeting = _Meeting(whole_number("size", size, minimum=1), real_number("timeout", timeout))
        return [cls(meeting, rank) for rank in range(meeting.size)]

    def allgather(self, obj: Any) -> list[Any]:
        """Wait for every thread of the group, and return their objects.

        Args:
            obj: This rank's object, which can be pickled.

        Returns:
            A copy of each rank's object, in rank order.

        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with ThreadPoolExecutor(2) as pool:
        ...     list(pool.map(ThreadComm.allgather, ThreadComm.group(2), ["a", "b"]))
        [['a', 'b'], ['a', 'b']]
        """
        payloads = self._meeting.meet(self.rank, pickle.dumps(obj, pickle.HIGHEST_PROTOCOL))
        return [pickle.loads(payloads[rank]) for rank in range(self.size)]

    def _processes(self, sharding: Sharding) -> list[int]:
        """For `_base.shards`: each rank's process, which is this one for all."""
        return [sharding.process] * self.size

    def __repr__(self) -> str:
        return f"ThreadComm(rank={self.rank}, size={self.size})"
