"""What a real process reports about itself."""

import sys
import types

import pytest

import rlmetrics as rlm
from tests.support import free_port, need_installed, run, run_together

AFTER_EXEC = """
import os, sys
ballast = b"x" * 300_000_000
code = "import rlmetrics as r; print(r.Logger(r.Metrics(), []).log(0)['memory/cpu_peak_bytes'])"
os.execv(sys.executable, [sys.executable, "-c", code])
"""

AMONG_JAX_PROCESSES = """
import sys, warnings
import jax
from jax._src import xla_bridge
import rlmetrics as rlm

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    rlm.Logger(rlm.Metrics(), [])
    assert not caught
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address, 2, int(sys.argv[2]), cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    rlm.Logger(rlm.Metrics(), [])
assert not xla_bridge.backends_are_initialized()
print(caught[-1].message)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the peak through exec")
def test_the_peak_memory_is_not_that_of_the_launcher():
    assert 1e7 < int(run(sys.executable, "-c", AFTER_EXEC)) < 2e8


def test_a_forgotten_communicator_warns_if_jax_counts_several_processes(monkeypatch):
    module = types.SimpleNamespace(global_state=types.SimpleNamespace(num_processes=2))
    monkeypatch.setitem(sys.modules, "jax._src.distributed", module)
    with pytest.warns(UserWarning, match="JAX has 2 processes"):
        rlm.Logger(rlm.Metrics(), [])


def test_a_forgotten_communicator_warns_among_jax_processes():
    need_installed("jax")
    command = sys.executable, "-c", AMONG_JAX_PROCESSES, free_port()
    for code, out, err in run_together([(*command, rank) for rank in range(2)]):
        assert code == 0, err
        assert "JAX has 2 processes" in out
