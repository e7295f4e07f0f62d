"""A sink to watch a Logger with, and readers of logs that share no code with the library."""

import contextlib
import csv
import errno
import json
import warnings
from unittest import mock

import numpy as np

from tests.support import need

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


@contextlib.contextmanager
def no_room():
    """No built-in sink can append to a file, and a Logger's warning of that is not shown."""

    def opened(path, mode="r", **options):
        if mode == "ab":
            raise DISK_FULL
        return real_open(path, mode, **options)

    real_open = open
    with mock.patch("builtins.open", opened), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*No space left")
        yield


def read_csv(path):
    """A dict of text for each row."""
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    """One column of what `read_csv` gave, with NaN for an empty cell."""
    return np.array([float(row[name] or "nan") for row in rows])


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_events(folder):
    """The event of each row in a folder, whatever a restart marker would hide."""
    loader = need("tensorboard.backend.event_processing.event_file_loader").LegacyEventFileLoader
    events = [e for path in sorted(folder.glob("*tfevents*")) for e in loader(str(path)).Load()]
    return [event for event in events if event.WhichOneof("what") in ("summary", None)]
