import sys

import rlmetrics as rlm
from tests.support import need_installed, run
from tests.typed import client


def test_a_typed_client_passes_and_its_mistakes_are_found(tmp_path):
    need_installed("mypy")
    options = "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"
    assert "Success" in run(sys.executable, "-m", "mypy", *options, client.__file__)


def test_the_client_runs():
    assert client.train(rlm.LocalComm(), [])[0] == rlm.__version__
