"""A sink to watch a Logger with, and readers of logs that share no code with the library."""

import csv
import errno
import json

import numpy as np

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


class Recorder:
    """A sink that notes each call, or raises `error` while it has one."""

    def __init__(self, error=None):
        self.events = []
        self.error = error

    def __call__(self, row, step):
        if self.error:
            raise self.error
        self.events.append(step)

    def rewind(self, step):
        if self.error:
            raise self.error
        self.events.append(f"rewind {step}")

    def close(self):
        self.events.append("close")


def read_csv(path):
    """A dict of text for each row."""
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    """One column of what `read_csv` gave, with NaN for an empty cell."""
    return np.array([float(row[name] or "nan") for row in rows])


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
