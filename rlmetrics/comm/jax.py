"""A communicator over JAX's processes."""

from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import import_optional
from rlmetrics.comm._frames import allgather_framed


class JaxComm:
    """The processes of a JAX job. Build it after `jax.distributed.initialize`."""

    def __init__(self) -> None:
        jax = import_optional("jax", extra="jax")
        self._multihost = import_optional("jax.experimental.multihost_utils", extra="jax")
        self.rank: int = jax.process_index()
        self.size: int = jax.process_count()

    def allgather(self, obj: Any) -> list[Any]:
        # Bytes, because JAX would narrow float64 and int64 to 32 bits.
        return allgather_framed(self._gather, obj)

    def _gather(self, frame: Array) -> Array:
        return np.asarray(self._multihost.process_allgather(frame)).reshape(self.size, len(frame))

    def __repr__(self) -> str:
        return f"JaxComm(rank={self.rank}, size={self.size})"
