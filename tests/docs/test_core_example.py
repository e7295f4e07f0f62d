"""The example that uses only the four small things."""

import re
import sys

import numpy as np
import pytest

from tests.support import ROOT, mpiexec, need_installed, run

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "docs/examples" / "mean_of_means.py"


def printed_on_threads(workers):
    need_installed("gymnasium")
    return run(sys.executable, SCRIPT, "--workers", workers)


def columns(printed):
    """The mean of the ranks, the pooled number and that of one process, for all printed rows."""
    rows = [line.split() for line in printed.splitlines() if line and not line.startswith("step")]
    assert len(rows) == 10
    return np.array([row[1:] for row in rows], dtype=float).T


@pytest.fixture(scope="module")
def on_four_threads():
    return printed_on_threads(4)


def test_only_the_mean_of_the_ranks_is_off(on_four_threads):
    of_ranks, pooled, one_process = columns(on_four_threads)
    assert pooled.tolist() == one_process.tolist()
    assert (abs(of_ranks / one_process - 1) > 0.01).all()


def test_an_empty_rank_changes_only_the_mean_of_the_ranks(on_four_threads):
    assert columns(printed_on_threads(7))[1:].tolist() == columns(on_four_threads)[1:].tolist()


@pytest.mark.distributed
def test_mpi_prints_the_same(on_four_threads):
    need_installed("mpi4py")
    assert run(*mpiexec(4, SCRIPT)) == on_four_threads


def test_it_uses_only_the_four_things():
    used = set(re.findall(r"\brlm\.(\w+)", SCRIPT.read_text(encoding="utf-8")))
    four = {"reduce_towers", "nanmoments", "allgather_flat", "contains_multiple"}
    assert used == four | {"ThreadComm"}
