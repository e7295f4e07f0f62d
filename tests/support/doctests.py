"""A pytest plugin for the docstring examples that need an optional dependency.

pyproject.toml loads it, since a conftest.py for them would have to be inside the package.
"""

import sys

import pytest

from tests.support import need_installed

NEEDS = {
    "rlmetrics/comm/jax.py": "jax",
    "rlmetrics/comm/torch.py": "torch",
    "rlmetrics/sinks/tensorboard.py": "tensorboard",
}


@pytest.fixture(autouse=True)
def dependency_of_an_example(request):
    file = request.node.nodeid.partition("::")[0]
    if file not in NEEDS:
        return
    need_installed(NEEDS[file])
    if sys.platform == "linux":  # Otherwise gloo listens on the address of the host's name.
        request.getfixturevalue("monkeypatch").setenv("GLOO_SOCKET_IFNAME", "lo")
