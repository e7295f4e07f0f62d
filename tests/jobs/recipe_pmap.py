"""Run the recipe for `pmap` on four CPU devices, and print the results as JSON."""

import json
import os

import numpy as np

from tests.recipes.page import recipe

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"

names = recipe("`psum` under `pmap`", masks=np.tri(4, dtype=np.int32), comm=None)
names["metrics"].add({"tokens_of_all_copies": names["total"]})
print(json.dumps(names["metrics"].reduce()))
