"""The GRPO example, against numpy and against itself in one process."""

import sys

import numpy as np
import pytest

from rlmetrics.testing import run_ranks
from tests.recipes.page import logged
from tests.support import ROOT, need, run, torchrun

torch = need("torch")
grpo = need("docs.examples.grpo")

SCRIPT = ROOT / "docs/examples" / "grpo.py"


def test_a_group_may_lie_on_several_ranks():
    prompts = np.array([7, 3, 7, 0, 3, 7, 7, 0, 12, 3, 0, 7])
    rewards = np.random.default_rng(0).normal(size=12).astype(np.float32)
    rewards[prompts == 0] = 0.1  # That group is all equal, and 12 has one sample.

    def rank(comm):
        rows = np.split(np.arange(12), [2, 2, 9])[comm.rank]
        return grpo.group_advantages(torch.tensor(rewards[rows]), torch.tensor(prompts[rows]), comm)

    wanted = np.zeros(12, np.float32)
    for prompt in (7, 3):
        members = rewards[prompts == prompt]
        wanted[prompts == prompt] = (members - members.mean()) / members.std(ddof=1)
    torch.testing.assert_close(torch.cat(run_ranks(rank, 4)), torch.tensor(wanted))


def test_rounding_in_a_reward_is_no_advantage():
    rewards = torch.tensor([0.1, 0.7, 0.7, 0.7]) + torch.tensor([0.6, 0, 0, 0])
    assert rewards[0] != rewards[1]
    assert grpo.group_advantages(rewards, torch.zeros(4, dtype=int), None).abs().max() < 0.001


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The folder that one process leaves."""
    folder = tmp_path_factory.mktemp("grpo")
    run(sys.executable, SCRIPT, "--folder", folder)
    return folder


@pytest.mark.slow
def test_it_learns_the_task(alone):
    first, *_, last = logged(alone, "progress.csv")
    assert first["time/steps_per_second"] > 0
    assert first["entropy"] == pytest.approx(np.log(5))
    assert first["reward"] < 0.3 < 0.8 < last["reward"]
    assert last["length/p50"] == 4


@pytest.mark.distributed
def test_two_ranks_log_what_one_does(alone, tmp_path):
    (tmp_path / "progress.csv").write_bytes((alone / "progress.csv").read_bytes())
    run(*torchrun(2, SCRIPT), "--iterations", 5, "--folder", tmp_path)  # The folder's second run.
    wanted = logged(alone, "progress.csv")[:5]
    for row, own in zip(logged(tmp_path, "progress.csv"), wanted, strict=True):
        for name in ("step", "reward", "entropy", "tokens", "length/p50", "length/p90"):
            assert row[name] == pytest.approx(own[name], rel=1e-5), name
