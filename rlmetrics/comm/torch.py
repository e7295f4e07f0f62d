"""A communicator over torch.distributed."""

import functools
from typing import Any, NamedTuple

from rlmetrics._base.adapter import Sharding
from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import import_optional
from rlmetrics.comm._frames import allgather_framed


class _Seat(NamedTuple):
    rank: int
    size: int
    device: Any


class TorchComm:
    """The ranks of a `torch.distributed` process group, by default the world.

    Build it after `init_process_group`. With NCCL, call `torch.cuda.set_device` first. A pickle of
    the default group's stands for the group of whichever process uses it.

    >>> from rlmetrics import nanmean
    >>> def mean_over_ranks(losses):
    ...     return nanmean(losses, TorchComm())
    """

    _group: Any = None

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self._seat = self._find_seat()

    @functools.cached_property
    def _seat(self) -> _Seat:
        """A copy takes its seat when it is first used."""
        return self._find_seat()

    def _find_seat(self) -> _Seat:
        torch = import_optional("torch", extra="torch")
        distributed, group = torch.distributed, self._group
        if not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError(
                "TorchComm needs a process group. Call torch.distributed.init_process_group "
                "first, or pass comm=None in a single process."
            )
        if distributed.get_rank(group) < 0:
            raise ValueError(
                f"Rank {distributed.get_rank()} is not a member of this group. "
                "Build TorchComm(group) on its members only."
            )
        self._group = None if group is distributed.group.WORLD else group
        # Such as "cpu:gloo,cuda:nccl". The bytes start on the CPU, so they stay there if they can.
        backends = distributed.get_backend_config(group)
        device = "cpu" if "cpu:" in backends else backends.partition(":")[0]
        if device != "cpu":  # The current device belongs to a thread, and another may log.
            device = f"{device}:{getattr(torch, device).current_device()}"
        return _Seat(distributed.get_rank(group), distributed.get_world_size(group), device)

    @functools.cached_property
    def rank(self) -> int:
        return self._seat.rank

    @functools.cached_property
    def size(self) -> int:
        return self._seat.size

    def allgather(self, obj: Any) -> list[Any]:
        return allgather_framed(self._gather, obj)

    def _gather(self, frame: Array) -> Array:
        torch = import_optional("torch", extra="torch")
        mine = torch.from_numpy(frame).to(self._seat.device)
        everyone = mine.new_empty((self.size, len(frame)))
        torch.distributed.all_gather(list(everyone), mine, group=self._group)
        frames: Array = everyone.cpu().numpy()
        return frames

    def _processes(self, sharding: Sharding) -> list[int] | None:
        """Each rank's process, by the numbers that a `DTensor` has for them."""
        distributed = import_optional("torch", extra="torch").distributed
        ranks: list[int] = distributed.get_process_group_ranks(
            self._group or distributed.group.WORLD
        )
        return ranks if sharding.framework == "torch" else None

    def __getstate__(self) -> dict[str, Any]:
        if self._group is not None:
            raise TypeError("only the default process group is the same in every process")
        seated = "_seat", "rank", "size"
        return {name: value for name, value in vars(self).items() if name not in seated}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchComm":
        return self

    def __repr__(self) -> str:
        seated = "_seat" in vars(self)
        return f"TorchComm(rank={self.rank}, size={self.size})" if seated else "TorchComm()"
