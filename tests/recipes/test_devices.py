"""The recipes for compiled code and for arrays on devices."""

import functools
import json

import numpy as np
import pytest

import rlmetrics as rlm
from tests.recipes.page import job, recipe
from tests.support import need, need_installed, needs_process_groups
from tests.support.devices import lazy


class Counters:
    """Two envs that observe their episode's time. The episodes last 2 and 3 steps."""

    def __init__(self, device):
        self.time = device.put([0.0, 0.0])
        self.lengths = device.put([2.0, 3.0])
        self.actions = []

    def step(self, action):
        torch = need("torch")
        self.actions.append(action)
        terminated = self.time + 1 == self.lengths
        self.time = torch.where(terminated, torch.zeros_like(self.time), self.time + 1)
        return self.time[:, None], 10 * self.lengths, terminated, torch.zeros_like(terminated)


def two_rollouts(horizon):
    device = lazy()
    env = Counters(device)
    metrics = rlm.Metrics({"return": rlm.Concat()})
    rollout = recipe(
        "A simulator on a GPU",
        env=env,
        policy=lambda scaled: scaled,
        horizon=horizon,
        metrics=metrics,
        normalizer=rlm.Normalizer(1),
        episodes=rlm.Episodes(2, autoreset="same_step"),
    )["rollout"]

    class NoFloat64(device.torch.overrides.TorchFunctionMode):
        """Makes the device refuse it, as MPS does."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, device.torch.Tensor) and not result.is_cpu:
                assert result.dtype != device.torch.float64, function
            return result

    with NoFloat64(), device.reads() as reads:
        rollout(rollout(env.time[:, None]))
    return {
        "reads": len(reads),
        "returns": metrics.reduce()["episode"]["return"].tolist(),
        "scaled": device.torch.stack(env.actions).cpu().flatten().tolist(),
    }


@pytest.mark.slow
def test_a_simulator_is_read_once_for_each_rollout():
    short = two_rollouts(6)
    long = two_rollouts(18)
    assert 0 < short["reads"] == long["reads"]
    assert short["returns"] == [40, 90, 40, 40, 90] * 2
    times = (np.arange(6)[:, None] % [2, 3]).ravel()
    assert short["scaled"] == pytest.approx([*times, *(times - times.mean()) / times.std()])


@pytest.mark.slow
def test_values_returned_from_a_full_graph_are_those_of_one_batch(monkeypatch):
    torch = need("torch")
    # The default back end needs a C++ compiler, and most of a minute.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    inputs, targets = np.random.default_rng(0).normal(size=(2, 11, 1))
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    torch.nn.init.constant_(model.weight, 2)
    batches = zip(torch.tensor(inputs).split(4), torch.tensor(targets).split(4))
    metrics = rlm.Metrics()
    recipe("`torch.compile` and CUDA graphs", model=model, batches=batches, metrics=metrics)
    error = 2 * inputs - targets
    wanted = {"loss": np.square(error).mean(), "max_error": abs(error).max()}
    assert metrics.reduce() == pytest.approx(wanted)


@pytest.mark.slow
@needs_process_groups
def test_a_psum_counts_once():
    need_installed("jax")
    wanted = {"tokens": 10, "tokens_by_psum": 10, "tokens_of_all_copies": 40}
    assert json.loads(job("pmap")) == wanted
