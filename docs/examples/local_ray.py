"""Start a Ray instance that connects to nothing beyond this machine.

By default Ray probes a public address to learn its own IP, and asks cloud metadata services where
it runs. A job on a real cluster calls `ray.init()` instead of this.
"""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def local_ray():
    """Yield the `ray` module, started. It must not have been imported before."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        settings = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with mock.patch.dict(os.environ, settings):
            import ray

            ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
            try:
                yield ray
            finally:
                ray.shutdown()
