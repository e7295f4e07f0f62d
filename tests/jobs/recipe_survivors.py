"""One of three gloo ranks, of which rank 0 dies: recipe_survivors.py RANK FOLDER."""

import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import rlmetrics as rlm
from tests.recipes.page import recipe


def join(name, rank, size):
    dist.init_process_group("gloo", Path(name).absolute().as_uri(), rank=rank, world_size=size)
    return rlm.TorchComm()


rank = int(sys.argv[1])
os.chdir(sys.argv[2])
rules = {"steps": rlm.Lifetime()}
sinks = [rlm.CSV("run/progress.csv")]
metrics = rlm.Metrics(rules, comm=join("all", rank, 3))
logger = rlm.Logger(metrics, sinks)
metrics.add({"steps": 1000})
logger.log(3000)
metrics.add({"steps": [500, 3, 17][rank]})

# Not a barrier, which could itself fail on a slow rank once rank 0 is gone.
arrivals = dist.FileStore("arrivals")
arrivals.set(str(rank), "")
if rank == 0:
    arrivals.wait(["1", "2"])
    os._exit(9)
with pytest.raises(RuntimeError):
    logger.log(3020)
dist.destroy_process_group()

regroup = recipe("Going on in a smaller group", rules=rules, sinks=sinks)["regroup"]
regroup(metrics, logger, join("survivors", rank - 1, 2), 3020)
dist.barrier()
dist.destroy_process_group()
