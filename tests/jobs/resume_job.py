"""Save between two logs, or resume from that, on MPI ranks: resume_job PATH save|load."""

import json
import pathlib
import sys

from mpi4py import MPI

import rlmetrics as rlm

comm = MPI.COMM_WORLD
path = pathlib.Path(sys.argv[1])
rules = {"seconds": rlm.PerWorker(across=rlm.Concat()), "calls": rlm.Lifetime()}
metrics = rlm.Metrics(rules, comm=comm)


def work(calls):
    for _ in range(calls):
        metrics.add({"seconds": comm.rank + 1, "calls": 1})


if sys.argv[2] == "save":
    work(48)
    metrics.reduce()
    work(4)
    metrics.sync()
    if comm.rank == 0:
        path.write_text(json.dumps(metrics.state_dict()))
else:
    metrics.load_state_dict(json.loads(path.read_text()))
    work(2)
    result = metrics.reduce()
    if comm.rank == 0:
        print(result["seconds"].tolist(), result["calls"])
