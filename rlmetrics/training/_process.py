"""Notice a process that is one of several, and that has been given no communicator."""

import os
import sys

_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def refuse_under_launcher(owner: str) -> None:
    """Raise if this process is one of several. Call it where `owner` has no communicator."""
    sizes = {variable: os.environ.get(variable) for variable in _WORLD_SIZES}
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        sizes["torch.distributed.get_world_size()"] = distributed.get_world_size()
    # To call it would start JAX's back end, after which the processes could not connect.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    sizes["JAX's process_count()"] = getattr(state, "num_processes", None)
    for source, size in sizes.items():
        if str(size).isdecimal() and int(str(size)) > 1:
            raise ValueError(
                f"This process is one of several ({source}={size}), but its {owner} has no "
                "communicator, so each rank would act as if it were the only one. Pass the ranks' "
                "communicator as comm, or comm=LocalComm() if this process is meant to work alone."
            )
