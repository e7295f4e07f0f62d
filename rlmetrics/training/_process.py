"""What the process can tell about itself: its peak memory, and whether it has sibling ranks."""

import os
import sys
import warnings

_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def peak_memory() -> dict[str, int]:
    """The peaks that this platform reports, under their names in a row."""
    peaks = {}
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks["memory/cpu_peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized():
        peaks["memory/gpu_peak_bytes"] = cuda.max_memory_allocated()
    return peaks


def warn_if_one_of_several(owner: str) -> None:
    """Warn, from a constructor, that `owner` has no communicator although it seems to need one."""
    if sign := _sign_of_other_ranks():
        warnings.warn(
            f"This process is one of several ({sign}), but its {owner} has comm=None, so every "
            "rank will write. Pass a communicator, or LocalComm() if you mean that.",
            stacklevel=3,
        )


def _sign_of_other_ranks() -> str | None:
    """Why this process looks like one of several, or None if it does not."""
    for variable in _WORLD_SIZES:
        size = os.environ.get(variable, "")
        if size.isdecimal() and int(size) > 1:
            return f"{variable}={size}"
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        size = distributed.get_world_size()
        return f"torch.distributed has {size} ranks" if size != 1 else None
    return None
