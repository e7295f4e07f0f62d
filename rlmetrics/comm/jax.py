"""A communicator over JAX's processes."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlmetrics._base.checks import import_optional
from rlmetrics.comm._frames import Bytes, allgather_framed


class JaxComm:
    """The processes of a JAX job. Build it after `jax.distributed.initialize`.

    Without that call the job is this process alone. A pickle of it stands for the job of
    whichever process uses it.

    >>> import jax.numpy as jnp
    >>> from rlmetrics import nanmean
    >>> comm = JaxComm()
    >>> comm
    JaxComm(rank=0, size=1)
    >>> nanmean(jnp.array([1.0, 4.0]), comm)
    2.5
    """

    def __init__(self) -> None:
        import_optional("jax", extra="jax")

    @property
    def rank(self) -> int:
        """This process's number, from 0: `jax.process_index()`."""
        return int(import_optional("jax", extra="jax").process_index())

    @property
    def size(self) -> int:
        """The number of processes: `jax.process_count()`."""
        return int(import_optional("jax", extra="jax").process_count())

    def allgather(self, obj: Any) -> list[Any]:
        """Wait for every process, and return their objects.

        A Ctrl-C that comes meanwhile is handled once they have all arrived.

        Args:
            obj: This rank's object, which can be pickled. It travels as bytes, so JAX does not
                narrow its float64 and int64 to 32 bits.

        Returns:
            A copy of each rank's object, in rank order.

        >>> JaxComm().allgather({"steps": 2**40})
        [{'steps': 1099511627776}]
        """
        return allgather_framed(self._gather, obj)

    def _gather(self, frame: Bytes) -> Bytes:
        multihost = import_optional("jax.experimental.multihost_utils", extra="jax")
        jax = import_optional("jax", extra="jax")
        # Without jit it would return only this process's frame. The caller's guard against
        # transfers is meant for the caller's own arrays.
        with jax.disable_jit(False), jax.transfer_guard("allow"):
            return np.asarray(multihost.process_allgather(frame)).reshape(-1, len(frame))

    def __repr__(self) -> str:
        return f"JaxComm(rank={self.rank}, size={self.size})"
