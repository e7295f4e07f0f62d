"""Forget the communicator: python -m tests.jobs.no_communicator_job FOLDER."""

import sys
from pathlib import Path

import rlmetrics as rlm

folder = Path(sys.argv[1])
try:
    rlm.Logger(rlm.Metrics(), [rlm.CSV(folder / "log.csv")]).log(1)
except ValueError as error:
    print(error, flush=True)
try:
    rlm.Checkpoints(folder, Path.touch).save(1)
except ValueError as error:
    print(error, flush=True)
