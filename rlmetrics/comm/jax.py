"""A communicator over JAX's processes."""

import functools
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import import_optional
from rlmetrics.comm._frames import allgather_framed


class JaxComm:
    """The processes of a JAX job. Build it after `jax.distributed.initialize`.

    A pickle of it stands for the job of whichever process uses it.

    >>> from rlmetrics import nanmean
    >>> def mean_over_processes(losses):
    ...     return nanmean(losses, JaxComm())
    """

    def __init__(self) -> None:
        import_optional("jax", extra="jax")

    @functools.cached_property
    def rank(self) -> int:
        return int(import_optional("jax", extra="jax").process_index())

    @functools.cached_property
    def size(self) -> int:
        return int(import_optional("jax", extra="jax").process_count())

    def allgather(self, obj: Any) -> list[Any]:
        # Bytes, because JAX would narrow float64 and int64 to 32 bits.
        return allgather_framed(self._gather, obj)

    def _gather(self, frame: Array) -> Array:
        multihost = import_optional("jax.experimental.multihost_utils", extra="jax")
        return np.asarray(multihost.process_allgather(frame)).reshape(-1, len(frame))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("rank", "size")}

    def __repr__(self) -> str:
        return f"JaxComm(rank={self.rank}, size={self.size})"
