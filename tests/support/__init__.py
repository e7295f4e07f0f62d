"""Helpers that several test files share."""

import contextlib
import importlib.util
import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rlmetrics.testing import run_ranks

ROOT = Path(__file__).parents[2]
NAN = math.nan
INF = math.inf
MPIEXEC = Path(sys.executable).parent / "mpiexec"

ON_WINDOWS = sys.platform == "win32"
needs_fork = pytest.mark.skipif(ON_WINDOWS, reason="Windows cannot fork")
needs_signals = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no POSIX signals")
needs_permissions = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no POSIX permissions")
# Only by its process group can a test end whatever a job has started.
needs_process_groups = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no process groups")
needs_mpi = pytest.mark.skipif(ON_WINDOWS, reason="the mpich wheel for Windows has no MPI")


def need(module):
    """Import an optional dependency. If it is missing the test skips, except in CI."""
    is_missing = importlib.util.find_spec(module.partition(".")[0]) is None
    if is_missing and not os.environ.get("CI"):
        pytest.skip(f"{module} is not installed", allow_module_level=True)
    return importlib.import_module(module)


def need_installed(package):
    """As `need`, for a package that only a child process imports."""
    if importlib.util.find_spec(package) is None:
        need(package)


class Clock:
    """Stored pickles name this class, so it stays here."""

    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now


class Counting:
    """A communicator that counts its allgathers."""

    def __init__(self, comm):
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self.calls = 0

    def allgather(self, obj):
        self.calls += 1
        return self.comm.allgather(obj)


class CutOffComm:
    """A rank and a size, for calls that do not communicate."""

    def __init__(self, rank, size):
        self.rank = rank
        self.size = size

    def allgather(self, obj):
        raise ConnectionError("the link is down")


def kind_of(value):
    """Numpy's scalars count as the Python numbers that they stand for."""
    if isinstance(value, np.ndarray):
        return "array of " + ("floats" if value.dtype.kind == "f" else "whole numbers")
    return type(value.item() if isinstance(value, np.generic) else value)


def assert_same(got, wanted, tolerance=1e-9, where="result", floor=1e-13):
    """Compare nested results, key order aside. NaN equals NaN, and 2 is neither 2.0 nor an array.

    Floats may differ by the share `tolerance`, or near 0, where digits cancel, by `floor`.
    """
    assert kind_of(got) == kind_of(wanted), f"{where}: {got!r} is not {wanted!r}"
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), where
        for key in wanted:
            assert_same(got[key], wanted[key], tolerance, f"{where}/{key}", floor)
    elif isinstance(wanted, list | tuple):
        assert_same(dict(enumerate(got)), dict(enumerate(wanted)), tolerance, where, floor)
    elif kind_of(wanted) in (float, "array of floats"):
        assert np.shape(got) == np.shape(wanted), where
        absolute = floor if tolerance else 0
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=absolute, err_msg=where)
    else:
        assert np.array_equal(got, wanted), f"{where}: {got!r} is not {wanted!r}"


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def shared_error(fn, size):
    """Run `fn` on every rank, require one and the same error of all, and return it."""

    def attempt(comm):
        with pytest.raises((TypeError, ValueError)) as caught:
            fn(comm)
        return caught.value

    errors = run_ranks(attempt, size)
    assert len({(type(error), str(error)) for error in errors}) == 1
    return errors[0]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def started(*command, env=None, cwd=ROOT):
    """Start a command in a process group of its own, which does not outlive the block."""
    loopback = {}
    if sys.platform == "linux":
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **loopback, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            kill_group(process)


def kill_group(process):
    if ON_WINDOWS:  # It has no process groups to signal, so only the leader ends.
        process.kill()
        return
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(*command, timeout=120, **options):
    """Run a command that must succeed, and return what it printed."""
    with started(*command, **options) as process:
        out, err = process.communicate(timeout=timeout)
    assert process.returncode == 0, f"{out}\n{err}"
    return out


def run_together(commands, timeout=120):
    """Run commands at once, and return each one's exit code, output and error output."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(*command)) for command in commands]
        outputs = [process.communicate(timeout=timeout) for process in processes]
    return [(process.returncode, *output) for process, output in zip(processes, outputs)]


def mpiexec(ranks, *arguments):
    return MPIEXEC, "-n", ranks, sys.executable, "-m", "mpi4py", *arguments


def torchrun(ranks, *arguments):
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = sys.executable, "-m", "torch.distributed.run"
    return *launcher, f"--nproc-per-node={ranks}", *address, *arguments
