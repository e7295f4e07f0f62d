"""What it costs to reopen and to rewind a long log: python -m tests.benchmarks.logs."""

import shutil
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import rlmetrics as rlm
from tests.benchmarks.harness import figure, print_header, print_row, times

ROW = {f"train/key_{index}": value for index, value in enumerate(np.linspace(0, 1, 20).tolist())}
MEGABYTE = 10**6


def make_log(kind, folder, megabytes):
    """Write rows of 20 floats until the log has about that size, and return the last step."""
    sink = kind(folder / "log")
    step = 0
    while sum(path.stat().st_size for path in folder.rglob("*")) < megabytes * MEGABYTE:
        for _ in range(200):
            step += 1
            sink(ROW, step)
    return step


def seconds_to_reopen(kind, folder, step):
    start = time.process_time()
    kind(folder / "log")(ROW, step)
    return time.process_time() - start


def bytes_to_rewind(kind, folder, step):
    tracemalloc.start()
    try:
        kind(folder / "log").rewind(step)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main():
    columns = "Log, MB", "Reopening, s", "Beside a tenth of that log", "Rewinding half, MB"
    print_header("logs", "Sink", *columns)
    # TensorBoard's checksum is a loop in Python, which takes minutes while memory is traced.
    for kind, megabytes in ((rlm.CSV, 30), (rlm.JSONL, 30), (rlm.TensorBoard, 3)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name, "run")
            step = make_log(kind, folder, megabytes / 10)
            small = min(seconds_to_reopen(kind, folder, step) for _ in range(3))
            shutil.rmtree(folder)
            step = make_log(kind, folder, megabytes)
            large = seconds_to_reopen(kind, folder, step)
            peak = bytes_to_rewind(kind, folder, step // 2) / MEGABYTE
        print_row(kind.__name__, megabytes, figure(large), times(large / small), figure(peak))


if __name__ == "__main__":
    main()
