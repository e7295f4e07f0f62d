"""Ctrl-C inside a log: python -m tests.jobs.interrupted_job ENGINE ADDRESS RANK FOLDER WHO.

Rank 0 waits in `log` for rank 1, which first sends it SIGINT. WHO is "one", or "both" if rank 1
gets the signal too. Each prints what became of its logs, and saves.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import rlmetrics as rlm


def torch_comm(address, rank):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"tcp://{address}", world_size=2, rank=rank)
    return rlm.TorchComm


def jax_comm(address, rank):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    return rlm.JaxComm


def train(comm, logger, waiting, who):
    pids = comm.allgather(os.getpid())
    if comm.rank == 0:
        comm.before_frame = waiting.touch
    else:
        while not waiting.exists():
            time.sleep(0.01)
        os.kill(pids[0], signal.SIGINT)
        if who == "both":
            signal.raise_signal(signal.SIGINT)
    logger.log(1)
    print("row")


def main(engine, address, rank, folder, who):
    class Watched(globals()[f"{engine}_comm"](address, int(rank))):
        def before_frame(self):
            pass

        def _gather(self, frame):
            self.before_frame()
            return super()._gather(frame)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    comm = Watched()
    metrics = rlm.Metrics({"*": rlm.Window(100)}, comm=comm)
    values = np.random.default_rng(comm.rank).normal(size=(30, 100))  # More than a frame holds.
    metrics.add({f"key{index}": row for index, row in enumerate(values)})
    logger = rlm.Logger(metrics, [])
    try:
        train(comm, logger, Path(folder, "waiting"), who)
    except KeyboardInterrupt:
        print("interrupted")
    try:
        logger.log(2)
        print("row")
    except (RuntimeError, ValueError) as error:
        print(type(error).__name__)
    Path(folder, f"state{rank}.json").write_text(json.dumps(logger.state_dict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
