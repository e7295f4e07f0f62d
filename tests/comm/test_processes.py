"""Real processes on loopback."""

import json
import signal
import sys

import pytest

from tests.support import (
    free_port,
    mpiexec,
    need,
    need_installed,
    needs_mpi,
    needs_signals,
    run,
    run_together,
    torchrun,
)

pytestmark = pytest.mark.distributed

JOB = "-m", "tests.jobs.collective_job"
GLOBAL = "-m", "tests.jobs.global_job"
INTERRUPTED = "-m", "tests.jobs.interrupted_job"


def passed(output):
    return sorted(line[7:] for line in output.splitlines() if line.startswith("passed "))


def two_processes(engine, job=JOB, *arguments):
    command = sys.executable, *job, engine, f"127.0.0.1:{free_port()}"
    return run_together([(*command, rank, *arguments) for rank in range(2)])


@needs_mpi
@pytest.mark.parametrize("size", [2, 4])
def test_mpi(size):
    need_installed("mpi4py")
    assert passed(run(*mpiexec(size, *JOB, "mpi"))) == [f"{rank}/{size}" for rank in range(size)]


def test_torch_and_a_subgroup():
    need_installed("torch")
    assert passed(run(*torchrun(3, *JOB, "torch"))) == ["0/2", "0/3", "1/2", "1/3", "2/3"]


def test_torch_on_other_back_ends():
    need_installed("torch")
    assert "passed\n" in run(sys.executable, *JOB, "other_back_ends")


@needs_signals
@pytest.mark.parametrize(
    ("engine", "who", "outcomes"),
    [
        # Rank 1 has counted rank 0's values, which rank 0 still holds, so the next log is refused.
        ("torch", "one", ["interrupted ValueError", "row ValueError"]),
        ("jax", "one", ["interrupted ValueError", "row ValueError"]),
        # Rank 1's last log meets rank 0's first, and rank 0's last finds that rank 1 has gone.
        ("torch", "both", ["interrupted RuntimeError", "interrupted row"]),
    ],
)
def test_every_rank_can_save_after_ctrl_c_in_a_log_of_two_frames(tmp_path, engine, who, outcomes):
    need_installed(engine)
    for rank, (code, out, err) in enumerate(two_processes(engine, INTERRUPTED, tmp_path, who)):
        # Gloo prints lines of its own in some releases.
        lines = [line for line in out.splitlines() if not line.startswith("[Gloo]")]
        assert (code, lines) == (0, outcomes[rank].split()), err
        state = json.loads((tmp_path / f"state{rank}.json").read_text())
        assert state["kind"] == "Logger"


@needs_signals
def test_the_survivor_of_a_killed_peer_keeps_its_values():
    need_installed("torch")
    survivor, victim = two_processes("torch_with_a_death")
    assert victim[0] == -signal.SIGKILL
    assert survivor[:2] == (0, "{'x': 2.0}\n"), survivor[2]


def test_jax():
    need_installed("jax")
    for rank, (code, out, err) in enumerate(two_processes("jax")):
        assert (code, passed(out)) == (0, [f"{rank}/2"]), err


@needs_signals
def test_jax_notices_a_preemption_after_a_reduce():
    need_installed("jax")
    for code, out, err in two_processes("jax_with_a_preemption"):
        assert (code, out.count("preempted")) == (0, 1), err


def test_global_arrays_on_two_jax_processes_with_two_devices_each():
    need_installed("jax")
    for code, out, err in two_processes("jax", GLOBAL):
        assert (code, out.count("passed")) == (0, 1), err


def test_dtensors_on_a_line_and_a_grid_of_gloo_ranks():
    need_installed("torch")
    assert run(*torchrun(4, *GLOBAL, "torch")).count("passed") == 4


def test_nccl():
    ranks = min(need("torch").cuda.device_count(), 2)
    if not ranks:
        pytest.skip("needs a GPU")
    assert run(*torchrun(ranks, *GLOBAL, "nccl")).count("passed\n") == ranks


def test_a_multiprocessing_pool():
    assert run(sys.executable, "-m", "tests.jobs.actor_job", "pool") == "passed\n"


def test_ray_actors():
    need_installed("ray")
    assert "passed\n" in run(sys.executable, "-m", "tests.jobs.actor_job", "ray")
