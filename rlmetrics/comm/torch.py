"""A communicator over torch.distributed."""

from typing import Any

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import import_optional
from rlmetrics.comm._frames import allgather_framed


class TorchComm:
    """The ranks of a `torch.distributed` process group, by default the world.

    Build it after `init_process_group`. With NCCL, call `torch.cuda.set_device` first.
    """

    def __init__(self, group: Any = None) -> None:
        self._torch = import_optional("torch", extra="torch")
        distributed = self._torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError(
                "TorchComm needs a process group. Call torch.distributed.init_process_group "
                "first, or pass comm=None in a single process."
            )
        self._group = group
        self.rank: int = distributed.get_rank(group)
        self.size: int = distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError(
                f"Rank {distributed.get_rank()} is not a member of this group. "
                "Build TorchComm(group) on its members only."
            )
        # Such as "cpu:gloo,cuda:nccl". The bytes start on the CPU, so they stay there if they can.
        backends = distributed.get_backend_config(group)
        self._device = "cpu" if "cpu:" in backends else backends.partition(":")[0]

    def allgather(self, obj: Any) -> list[Any]:
        return allgather_framed(self._gather, obj)

    def _gather(self, frame: Array) -> Array:
        mine = self._torch.from_numpy(frame).to(self._device)
        everyone = mine.new_empty((self.size, len(frame)))
        self._torch.distributed.all_gather(list(everyone), mine, group=self._group)
        frames: Array = everyone.cpu().numpy()
        return frames

    def __repr__(self) -> str:
        return f"TorchComm(rank={self.rank}, size={self.size})"
