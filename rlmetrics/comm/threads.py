"""A communicator for threads of one process."""

import pickle
import threading
from typing import Any

from rlmetrics._base.adapter import Sharding
from rlmetrics._base.checks import real_number, whole_number


class PeerLeftError(RuntimeError):
    """A rank has ended, so the allgather that this one waits in can never finish."""


class _Meeting:
    """What the ranks of one group share."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.timeout = min(timeout, threading.TIMEOUT_MAX)
        self.changed = threading.Condition()
        self.arrived: dict[int, bytes] = {}
        self.left: list[int] = []

    def meet(self, rank: int, payload: bytes) -> dict[int, bytes]:
        with self.changed:
            arrived = self.arrived
            if rank in arrived:
                raise RuntimeError(f"Two threads are using rank {rank}'s ThreadComm at once.")
            arrived[rank] = payload
            if len(arrived) == self.size:
                self.arrived = {}
                self.changed.notify_all()
            try:
                self.changed.wait_for(lambda: len(arrived) == self.size or self.left, self.timeout)
                if len(arrived) == self.size:
                    return arrived
                if self.left:
                    raise PeerLeftError(
                        f"Rank {self.left[0]} ended while rank {rank} waits for it."
                    )
                missing = [peer for peer in range(self.size) if peer not in arrived]
                raise TimeoutError(
                    f"Rank {rank} waited {self.timeout:g} s in allgather for ranks {missing}."
                )
            finally:
                if len(arrived) < self.size:  # Withdraw, so that the group can try again.
                    del arrived[rank]

    def leave(self, rank: int) -> None:
        with self.changed:
            self.left.append(rank)
            self.changed.notify_all()


class ThreadComm:
    """One thread's end of a group made by `ThreadComm.group`.

    Payloads are pickled, as between processes, so no two ranks share an object.

    >>> [comm.rank for comm in ThreadComm.group(3)]
    [0, 1, 2]
    """

    def __init__(self, _meeting: _Meeting, _rank: int) -> None:
        self._meeting = _meeting
        self.rank = _rank
        self.size = _meeting.size

    @classmethod
    def group(cls, size: int, timeout: float = 60) -> list["ThreadComm"]:
        """Return `size` communicators. One that waits `timeout` seconds raises `TimeoutError`."""
        meeting = _Meeting(whole_number("size", size, minimum=1), real_number("timeout", timeout))
        return [cls(meeting, rank) for rank in range(meeting.size)]

    def allgather(self, obj: Any) -> list[Any]:
        arrived = self._meeting.meet(self.rank, pickle.dumps(obj, pickle.HIGHEST_PROTOCOL))
        return [pickle.loads(arrived[rank]) for rank in range(self.size)]

    def _processes(self, sharding: Sharding) -> list[int]:
        return [sharding.process] * self.size

    def __repr__(self) -> str:
        return f"ThreadComm(rank={self.rank}, size={self.size})"
