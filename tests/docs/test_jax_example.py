"""The JAX trainer learns, and counts the same on one process and on two."""

import sys

import numpy as np
import pytest

from tests.support import ROOT, free_port, need_installed, run_together
from tests.support.logs import column, read_csv

pytestmark = pytest.mark.distributed

SCRIPT = ROOT / "docs/examples" / "jax_ppo.py"
ENVS, HORIZON, ITERATIONS = 64, 64, 20


def train(processes, folder):
    """Return the columns of the log, which has a row for each iteration."""
    need_installed("jax")
    (folder / "progress.csv").write_text("step\n1000000\n")  # Of an earlier run.
    command = "env", "JAX_PLATFORMS=cpu", sys.executable, SCRIPT, "--folder", folder
    command += "--iterations", ITERATIONS, "--log-every", 1
    command += "--processes", processes, "--port", free_port()
    outcomes = run_together([(*command, "--rank", rank) for rank in range(processes)])
    for rank, (code, out, err) in enumerate(outcomes):
        assert code == 0, err
        assert out.count("policy_loss") == (ITERATIONS if rank == 0 else 0)
    rows = read_csv(folder / "progress.csv")
    return {name: column(rows, name) for name in rows[0]}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return {processes: train(processes, tmp_path_factory.mktemp("jax_ppo")) for processes in (1, 2)}


@pytest.mark.parametrize("processes", [1, 2])
def test_it_learns(logs, processes):
    returns = logs[processes]["episode/return/mean"]
    assert logs[processes]["time/steps_per_second"][0] > 0
    assert returns[0] < 30
    assert np.nanmean(returns[-5:]) > 120


@pytest.mark.parametrize("processes", [1, 2])
def test_each_step_of_each_env_counts_once(logs, processes):
    log, steps = logs[processes], ENVS * HORIZON * np.arange(1, ITERATIONS + 1)
    assert log["step"].tolist() == log["train/interactions"].tolist() == steps.tolist()
    assert log["episode/steps_so_far/count"].tolist() == [ENVS] * ITERATIONS
    # Each step pays 1, and lies either in an episode that has ended or in one that is under way.
    ended = np.nancumsum(log["episode/return/mean"] * log["episode/return/count"])
    np.testing.assert_allclose(ended + ENVS * log["episode/steps_so_far/mean"], steps, rtol=1e-12)


def test_two_processes_log_what_one_does_until_rounding_parts_them(logs):
    alone, together = logs[1], logs[2]
    assert [*alone] == [*together]
    for name in alone:
        if name.startswith(("episode/", "train/")):
            assert together[name][0] == pytest.approx(alone[name][0], rel=1e-3), name
