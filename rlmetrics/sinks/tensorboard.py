"""Rows as TensorBoard events."""

import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlmetrics._base import files
from rlmetrics._base.arrays import Array, as_float, as_floats
from rlmetrics._base.checks import import_optional, whole_number
from rlmetrics.sinks._rows import read_row, warn_if_earlier

_OWN_FILE = re.compile(r"events\.out\.tfevents\.[0-9]{10}\.[0-9]{9}\.[0-9]+\.rlmetrics")
_BINS = 30
_HEAD, _TAIL = 12, 4  # Each record's length and its checksum, then the checksum of its data.


class TensorBoard:
    """Writes numbers as scalars, arrays as histograms of their finite values, strings as text.

    It writes in the calling thread. TensorBoard's own writer has a thread of its own, from which a
    full disk would surface too late to keep the row.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = files.as_path("folder", folder)
        events = import_optional("tensorboard.compat.proto.event_pb2", extra="tensorboard")
        records = import_optional("tensorboard.summary.writer.record_writer", extra="tensorboard")
        self._event, self._checksum = events.Event, records.masked_crc32c
        self._decode_error = import_optional(
            "google.protobuf.message", extra="tensorboard"
        ).DecodeError
        self._lock = threading.RLock()
        self._file: Path | None = None
        self._rewound_to: int | None = None

    def __call__(self, row: Any, step: int) -> None:
        """Write one row, which may be nested. It is flushed when the call returns."""
        flat, step = read_row(row, step)
        event = self._event(wall_time=time.time(), step=step)
        for name, value in flat.items():
            _add_value(event.summary, name.encode(errors="backslashreplace").decode(), value)
        with self._lock:
            if self._file is None or not self._file.exists():
                self._file = self._start_file(step)
            files.append(self._file, self._record(event))

    def _start_file(self, step: int) -> Path:
        everyones = sorted(self._folder.glob("*tfevents*"))
        if everyones and self._rewound_to is None:
            steps = [e.step for _, e in self._read(everyones[-1]) if e and e.HasField("summary")]
            warn_if_earlier(step, steps[-1] if steps else None, self._folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        events = [self._event(wall_time=time.time(), file_version="brain.Event:2")]
        # A START marker makes a running TensorBoard forget the points from its step on. One of its
        # readers ignores the first marker of a run, so a new folder gets one that purges nothing.
        if self._rewound_to is not None or not everyones:
            first = 0 if self._rewound_to is None else self._rewound_to + 1
            events.append(self._event(step=first, session_log={"status": "START"}))
        # TensorBoard reads files in the order of their names, whatever the clocks of two hosts say.
        taken = (int("".join(file.name.split(".")[3:5])) + 1 for file in self._own_files())
        seconds, nanoseconds = divmod(max([time.time_ns(), *taken]), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{os.getpid()}.rlmetrics"
        try:
            files.append(self._folder / name, b"".join(map(self._record, events)))
        except OSError:
            (self._folder / name).unlink(missing_ok=True)
            raise
        self._rewound_to = None
        return self._folder / name

    def rewind(self, step: int) -> None:
        """Move the events after `step` to `.dropped` files, which TensorBoard does not read."""
        step = whole_number("step", step)
        with self._lock:
            for file in self._own_files():
                keep, drop = list[bytes](), list[bytes]()
                for raw, event in self._read(file):
                    stays = event and (event.file_version or event.step <= step)
                    (keep if stays else drop).append(raw)
                if drop:
                    files.set_aside(file, keep=keep, drop=b"".join(drop))
            self._file, self._rewound_to = None, step

    def close(self) -> None:
        """Do nothing: the file is only open while a row is written."""

    def _own_files(self) -> list[Path]:
        return sorted(file for file in self._folder.glob("*") if _OWN_FILE.fullmatch(file.name))

    def _record(self, event: Any) -> bytes:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        return b"".join(part + struct.pack("<I", self._checksum(part)) for part in (length, data))

    def _read(self, file: Path) -> Iterator[tuple[bytes, Any]]:
        """Each record with its event. An end that a kill has torn comes last, with None."""
        data, start = file.read_bytes(), 0
        while start < len(data):
            length, checksum = struct.unpack("<QI", data[start : start + _HEAD].ljust(_HEAD, b"\0"))
            stop = start + _HEAD + length + _TAIL
            whole = stop <= len(data) and checksum == self._checksum(data[start : start + 8])
            body = data[start + _HEAD : stop - _TAIL]
            # The checksum is slow, and a power cut leaves its damage at the end of the file.
            if whole and not any(data[stop : stop + _HEAD]):
                whole = data[stop - _TAIL : stop] == struct.pack("<I", self._checksum(body))
            try:
                event = self._event.FromString(body) if whole else None
            except self._decode_error:
                event = None
            if event is None:
                yield data[start:], None
                return
            yield data[start:stop], event
            start = stop

    def __repr__(self) -> str:
        return f"TensorBoard({str(self._folder)!r})"


def _add_value(summary: Any, tag: str, value: Any) -> None:
    if isinstance(value, str):
        text = {"dtype": "DT_STRING", "string_val": [value.encode(errors="backslashreplace")]}
        summary.value.add(tag=tag, tensor=text, metadata={"plugin_data": {"plugin_name": "text"}})
    elif isinstance(value, np.ndarray):
        values = as_floats(value)
        finite = values[np.isfinite(values)]
        if len(finite):
            summary.value.add(tag=tag, histo=_histogram(finite))
    elif value is not None:
        summary.value.add(tag=tag, simple_value=as_float(value))


def _histogram(values: Array) -> dict[str, Any]:
    low, high = float(values.min()), float(values.max())
    with np.errstate(all="ignore"):
        # Not np.histogram, which fails on a range that is too narrow or too wide to divide.
        shares = np.linspace(0, 1, _BINS + 1)[1:]
        limits = np.unique(np.clip(low * (1 - shares) + high * shares, low, high))
        sums = {"sum": float(values.sum()), "sum_squares": float(np.square(values).sum())}
    counts = np.bincount(limits.searchsorted(values), minlength=len(limits))
    buckets = {"bucket_limit": limits.tolist(), "bucket": counts.tolist()}
    return {"min": low, "max": high, "num": len(values), **sums, **buckets}
