"""A communicator over torch.distributed."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from rlmetrics._base.adapter import Sharding
from rlmetrics._base.checks import import_optional
from rlmetrics.comm._frames import Bytes, allgather_framed


class _Membership(NamedTuple):
    """This process's place in a group."""

    rank: int
    size: int
    device: str  # Where the group's back end wants the tensors that it sends.


class TorchComm:
    """The ranks of a `torch.distributed` process group. Build it after `init_process_group`.

    With NCCL, call `torch.cuda.set_device` first. A pickle of the default group's communicator
    stands for the default group of whichever process uses it; no other can be pickled.

    Args:
        group: A process group that this rank is a member of. None means the default group.
            On XLA, pass a gloo group: `torch.distributed.new_group(backend="gloo")`.

    >>> import tempfile
    >>> import torch
    >>> import torch.distributed as dist
    >>> from rlmetrics import nanmean
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     store = dist.FileStore(f"{folder}/store", 1)  # Under torchrun, only "gloo" is needed.
    ...     dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    ...     comm = TorchComm()
    ...     print(comm, nanmean(torch.tensor([1.0, 4.0]), comm))
    ...     dist.destroy_process_group()
    TorchComm(rank=0, size=1) 2.5
    """

    _group: Any = None  # For a pickle that does not hold it.

    def __init__(self, group: Any = None) -> None:
        self._group = group
        _ = self._membership  # Look it up now, so that a missing group fails here.

    @functools.cached_property
    def _membership(self) -> _Membership:
        """A loaded pickle looks it up at first use, so that it loads where there is no group."""
        distributed = import_optional("torch", extra="torch").distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError(
                "TorchComm needs a process group. Call torch.distributed.init_process_group "
                "first, or pass comm=None in a single process."
            )
        if self._group is distributed.group.WORLD:
            self._group = None  # As None, the default group can be pickled.
        rank = distributed.get_rank(self._group)
        if rank < 0:
            raise ValueError(
                f"Rank {distributed.get_rank()} is not a member of this group. "
                "Build TorchComm(group) on its members only."
            )
        size = distributed.get_world_size(self._group)
        device = _device_for(distributed.get_backend_config(self._group))
        return _Membership(rank, size, device)

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._membership.rank

    @property
    def size(self) -> int:
        """The number of processes in the group."""
        return self._membership.size

    def allgather(self, obj: Any) -> list[Any]:
        """Wait for every rank of the group, and return their objects.

        A Ctrl-C that comes meanwhile is handled once they have all arrived.

        Args:
            obj: This rank's object, which can be pickled.

        Returns:
            A copy of each rank's object, in rank order.

        >>> import tempfile
        >>> import torch.distributed as dist
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     store = dist.FileStore(f"{folder}/store", 1)
        ...     dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        ...     print(TorchComm().allgather({"steps": 5}))
        ...     dist.destroy_process_group()
        [{'steps': 5}]
        """
        return allgather_framed(self._gather, obj)

    def _gather(self, frame: Bytes) -> Bytes:
        torch = import_optional("torch", extra="torch")
        # On torch 2.3, gloo's own thread may not write to a tensor made in inference mode.
        with torch.inference_mode(False):
            sent = torch.from_numpy(frame).to(self._membership.device)
            received = sent.new_empty((self.size, len(frame)))
            torch.distributed.all_gather(list(received), sent, group=self._group)
            frames: Bytes = received.cpu().numpy()
        return frames

    def _processes(self, sharding: Sharding) -> list[int] | None:
        """For `_base.shards`: each rank's process, by the number that a `DTensor` has for it."""
        if sharding.framework != "torch":
            return None
        distributed = import_optional("torch", extra="torch").distributed
        return list(distributed.get_process_group_ranks(self._group or distributed.group.WORLD))

    def __getstate__(self) -> dict[str, Any]:
        if self._group is not None:  # `check_travels` puts these words into its own sentence.
            raise TypeError("only the default process group is the same in every process")
        # The membership describes this process alone.
        return {name: value for name, value in vars(self).items() if name != "_membership"}

    def __deepcopy__(self, memo: dict[int, Any]) -> TorchComm:
        return self

    def __repr__(self) -> str:
        if "_membership" not in vars(self):  # A loaded pickle, in a process that may have no group.
            return "TorchComm()"
        return f"TorchComm(rank={self.rank}, size={self.size})"


def _device_for(backends: str) -> str:
    """The device to send from, for a group's back ends, such as "cpu:gloo,cuda:nccl"."""
    device_types = [backend.partition(":")[0] for backend in backends.split(",")]
    if "cpu" in device_types:  # The bytes start there.
        return "cpu"
    device_type = device_types[0]
    module: Any = getattr(import_optional("torch", extra="torch"), device_type, None)
    if not hasattr(module, "current_device"):
        raise ValueError(
            f"TorchComm cannot send over {backends!r}, as torch does not say which {device_type} "
            "device to use. Pass a gloo group: "
            'TorchComm(torch.distributed.new_group(backend="gloo")).'
        )
    # With its index, because the current device belongs to a thread, and another thread may log.
    return f"{device_type}:{module.current_device()}"
