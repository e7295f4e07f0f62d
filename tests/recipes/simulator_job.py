"""Run the recipe for a simulator on torch's lazy device, and print what it gave as JSON.

That device can be set up only once in a process, so this has one of its own.
"""

import json

import torch
from torch._lazy import ts_backend
from torch.utils._python_dispatch import TorchDispatchMode

import rlmetrics as rlm
from tests.recipes.page import recipe


class Reads(TorchDispatchMode):
    """Counts the transfers from the device to the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        from_device = args and isinstance(args[0], torch.Tensor) and not args[0].is_cpu
        to_host = isinstance(result, int | float) or getattr(result, "is_cpu", False)
        if from_device and to_host:
            self.count += 1
        return result


class Counters:
    """Two envs that observe their episode's time. The episodes last 2 and 3 steps."""

    def __init__(self):
        self.time = torch.zeros(2, device="lazy")
        self.lengths = torch.tensor([2.0, 3.0]).to("lazy")
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        terminated = self.time + 1 == self.lengths
        self.time = torch.where(terminated, torch.zeros_like(self.time), self.time + 1)
        return self.time[:, None], 10 * self.lengths, terminated, torch.zeros_like(terminated)


def two_rollouts(horizon):
    env = Counters()
    metrics = rlm.Metrics({"return": rlm.Concat()})
    normalizer = rlm.Normalizer(1)
    given = {"env": env, "policy": lambda scaled: scaled, "horizon": horizon, "metrics": metrics}
    given |= {"normalizer": normalizer, "episodes": rlm.Episodes(2, autoreset="same_step")}
    rollout = recipe("A simulator on a GPU", **given)["rollout"]
    with Reads() as reads:
        rollout(rollout(env.time[:, None]))
    return {
        "reads": reads.count,
        "returns": metrics.reduce()["episode"]["return"].tolist(),
        "scaled": torch.stack(env.actions).cpu().flatten().tolist(),
    }


ts_backend.init()
print(json.dumps([two_rollouts(6), two_rollouts(18)]))
