"""Devices to put arrays on, which can be kept busy and which count the transfers to the host.

JAX computes in the background on the CPU too, and torch's lazy device computes only when read.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest

from tests.support import need


class Torch:
    def __init__(self, device):
        self.torch, self.device = need("torch"), device

    def put(self, value):
        return self.torch.tensor(value).to(self.device)

    def spoil(self, array):
        array.zero_()

    busy = as_if_busy = contextlib.nullcontext

    @contextlib.contextmanager
    def reads(self):
        """A list that gets an item for each transfer to the host."""
        found = []

        class Watch(need("torch.utils._python_dispatch").TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                away = args and getattr(args[0], "is_cpu", True) is False
                if away and getattr(result, "is_cpu", not isinstance(result, list | tuple)):
                    found.append(function)
                return result

        with Watch():
            yield found


@functools.cache
def lazy():
    need("torch._lazy.ts_backend").init()
    return Torch("lazy")


def cuda():
    if not need("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    return Torch("cuda")


class Jax:
    """Inside `busy`, the arrays of `put` are truly unready: they come after a step that stalls.

    JAX lets only 32 computations queue up, so longer runs go under `as_if_busy`.
    """

    def __init__(self):
        self.jax = need("jax")
        self.after = self.jax.jit(lambda zero, value: value + zero.astype(value.dtype))
        self.spoil = self.jax.jit(lambda array: array * 0, donate_argnums=0)
        self.zero = self.jax.numpy.zeros(())

        def stall(gate):
            """Spin until the host opens the gate, or for some seconds."""
            closed = lambda turn: (gate[turn % len(gate)] == 0) & (turn < 2**31 - 9)  # noqa: E731
            turns = self.jax.lax.while_loop(closed, lambda turn: turn + 1, 0)
            square = (gate * (turns < 0)).reshape(32, 32).astype(np.float32)
            return (square @ square).sum()  # What seems cheap would run in the calling thread.

        # JAX shares the memory of an array that starts at a multiple of 64 bytes.
        memory = np.zeros(1024 + 16, np.int32)
        self.gate = memory[-memory.ctypes.data % 64 // 4 :][:1024]
        self.stall = self.jax.jit(stall)

    def as_if_busy(self):
        return mock.patch.multiple(need("rlmetrics._base.jax_arrays"), is_remote=lambda _: True)

    def put(self, value):
        return self.after(self.zero, np.asarray(value))

    @contextlib.contextmanager
    def busy(self):
        self.gate[:] = 0
        self.zero = self.stall(self.jax.device_put(self.gate))
        try:
            yield
            assert not self.zero.is_ready(), "something waited for the device"
        finally:
            self.gate[:] = 1
            self.zero.block_until_ready()

    @contextlib.contextmanager
    def reads(self):
        found, real = [], self.jax.device_get

        def counting(arrays):
            found.extend(self.jax.tree.leaves(arrays))
            return real(arrays)

        with mock.patch.object(self.jax, "device_get", counting):
            yield found


jax_cpu = functools.cache(Jax)
