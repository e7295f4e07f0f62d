"""One rank of a 2 by 2 mesh with tensor-parallel replicas: recipe_replicas.py RANK FOLDER."""

import os
import sys

import torch
from torch.distributed.device_mesh import init_device_mesh

from tests.recipes.page import recipe

os.chdir(sys.argv[2])
meeting = f"file://{os.getcwd()}/meeting"
torch.distributed.init_process_group("gloo", meeting, rank=int(sys.argv[1]), world_size=4)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
names = recipe("Tensor-parallel replicas", mesh=mesh)
rewards = torch.tensor([[1.0, 2.0, 3.0], [10.0]][mesh.get_local_rank("dp")])
with names["logger"] as logger:
    for step in (1, 2):
        names["metrics"].add({"tokens": 100 * len(rewards), "reward": rewards})
        print(logger.log(step)["tokens"])
torch.distributed.barrier()
torch.distributed.destroy_process_group()
