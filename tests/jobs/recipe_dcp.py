"""Resume from a sharded checkpoint, if any, and save one: recipe_dcp.py FOLDER RANK SIZE."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import rlmetrics as rlm
from tests.recipes.page import recipe

os.chdir(sys.argv[1])
rank = int(sys.argv[2])
size = int(sys.argv[3])
dist.init_process_group(
    "gloo", Path(f"meeting_{size}").absolute().as_uri(), rank=rank, world_size=size
)
comm = rlm.TorchComm()
metrics = rlm.Metrics({"tokens": rlm.Lifetime()}, comm=comm)
logger = rlm.Logger(metrics, [rlm.CSV("run/progress.csv")], start=0)
names = recipe("`torch.distributed.checkpoint`", comm=comm, metrics=metrics, logger=logger)

state = {"step": torch.tensor(0)}
if Path("saved").exists():
    names["load"](state, "saved")
step = int(state["step"])
metrics.add({"tokens": 100})
logger.log(step + 1)
logger.write({"eval": 1}, step + 1)  # Only rank 0's state knows where the file then ends.
metrics.add({"tokens": 10})  # No log has pooled these.
names["save"]({"step": torch.tensor(step + 1)}, "saved")
logger.write({"eval": -1}, step + 1)
logger.log(step + 2)
dist.barrier()
dist.destroy_process_group()
