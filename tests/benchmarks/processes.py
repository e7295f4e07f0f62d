"""What needs processes of its own: real ranks, import time, and a whole training run."""

import functools
import sys
import tempfile

from tests.benchmarks.harness import figure, median_times, print_header, print_row, times
from tests.support import mpiexec, run, torchrun


def main():
    print_header("processes", "Work", "Beside", "rlmetrics, ms", "Peer, ms", "Ratio")
    for launch, engine in ((torchrun, "gloo"), (mpiexec, "mpi")):
        print(run(*launch(2, "-m", "tests.benchmarks.ranks_job", engine)), end="")
    with tempfile.TemporaryDirectory() as cache:  # Both sides get bytecode, as after an install.
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        lines = "from rlmetrics import Metrics", "import numpy, tree"
        imports = [functools.partial(run, sys.executable, "-c", line, env=env) for line in lines]
        ours, theirs = median_times(imports, 21)
    cells = figure(1000 * ours), figure(1000 * theirs), times(theirs / ours)
    print_row("start Python and import `Metrics`", "`import numpy, tree`", *cells)
    print("\n" + run(sys.executable, "-m", "tests.benchmarks.share_job"), end="")
