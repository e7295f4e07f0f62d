"""What the process can tell about itself: its peak memory, and whether it has sibling ranks."""

import contextlib
import os
import re
import sys

_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def peak_memory() -> dict[str, int]:
    """Return the peaks that this platform reports, under their names in a row."""
    peaks = {}
    resident = _peak_resident_bytes()
    if resident is not None:
        peaks["memory/cpu_peak_bytes"] = resident
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized():
        # This reads the allocator's counters, and makes no context on a device that is not in use.
        devices = range(cuda.device_count())
        with contextlib.suppress(Exception):  # Another allocator, such as RMM's, keeps none.
            peaks["memory/gpu_peak_bytes"] = sum(map(cuda.max_memory_allocated, devices))
    return peaks


def _peak_resident_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    # Linux's `ru_maxrss` survives exec, so it may be the peak of whatever launched this program.
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        if match := re.search(rb"VmHWM:\s*([0-9]+) kB", status.read()):
            return int(match[1]) * 1024
    import resource  # Windows has no such module.

    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and the others kB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def refuse_under_launcher(owner: str) -> None:
    """Raise if this process is one of several. Call it where `owner` has no communicator."""
    evidence = _evidence_from_environment() or _evidence_from_torch() or _evidence_from_jax()
    if evidence is not None:
        raise ValueError(
            f"This process is one of several ({evidence}), but its {owner} has no communicator, so "
            "each rank would act as if it were the only one. Pass the ranks' communicator as comm, "
            "or comm=LocalComm() if this process is meant to work alone."
        )


def _evidence_from_environment() -> str | None:
    for variable in _WORLD_SIZES:
        size = os.environ.get(variable, "")
        if size.isdecimal() and int(size) > 1:
            return f"{variable}={size}"
    return None


def _evidence_from_torch() -> str | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        ranks = distributed.get_world_size()
        if ranks != 1:
            return f"torch.distributed has {ranks} ranks"
    return None


def _evidence_from_jax() -> str | None:
    # `jax.process_count()` would start the back end, after which the processes could not connect.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    processes = getattr(state, "num_processes", None)
    if processes is not None and processes > 1:
        return f"JAX has {processes} processes"
    return None
