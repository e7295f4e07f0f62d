"""What a real process reports about itself."""

import os
import sys

import pytest

import rlmetrics as rlm
from tests.support import (
    CutOffComm,
    free_port,
    mpiexec,
    need_installed,
    needs_mpi,
    run,
    run_together,
    torchrun,
)

AFTER_EXEC = """
import os, sys
ballast = b"x" * 300_000_000
code = "import rlmetrics as r; print(r.Logger(r.Metrics(), []).log(0)['memory/cpu_peak_bytes'])"
os.execv(sys.executable, [sys.executable, "-c", code])
"""

AMONG_JAX_PROCESSES = """
import sys
import jax
from jax._src import xla_bridge
import rlmetrics as rlm

rlm.Logger(rlm.Metrics(), [])
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(
    address, 2, int(sys.argv[2]), cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)
try:
    rlm.Logger(rlm.Metrics(), [])
except ValueError as error:
    print(error)
assert not xla_bridge.backends_are_initialized()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the peak through exec")
def test_the_peak_memory_is_not_that_of_the_launcher():
    assert 1e7 < int(run(sys.executable, "-c", AFTER_EXEC)) < 2e8


@pytest.mark.distributed
def test_a_forgotten_communicator_is_refused_among_jax_processes():
    need_installed("jax")
    command = sys.executable, "-c", AMONG_JAX_PROCESSES, free_port()
    for code, out, err in run_together([(*command, rank) for rank in range(2)]):
        assert code == 0, err
        assert "JAX's process_count()=2" in out


@pytest.mark.parametrize(
    "variable", ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]
)
@pytest.mark.parametrize(
    "build",
    [
        lambda comm: rlm.Logger(rlm.Metrics(comm=comm), []),
        lambda comm: rlm.Checkpoints("run", print, comm=comm),
    ],
    ids=["Logger", "Checkpoints"],
)
def test_under_a_launcher_a_communicator_must_be_named(monkeypatch, variable, build):
    monkeypatch.setenv(variable, "1")
    build(None)
    monkeypatch.setenv(variable, "4")
    build(rlm.LocalComm())
    build(CutOffComm(0, 4))
    with pytest.raises(ValueError, match=rf"{variable}=4.*LocalComm\(\)"):
        build(None)


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("launcher", "package"), [pytest.param(mpiexec, "mpi4py", marks=needs_mpi), (torchrun, "torch")]
)
def test_real_launchers_are_noticed_before_any_file(tmp_path, launcher, package):
    need_installed(package)
    out = run(*launcher(2, "-m", "tests.jobs.no_communicator_job", tmp_path))
    assert out.count("no communicator") == 4
    assert os.listdir(tmp_path) == []
