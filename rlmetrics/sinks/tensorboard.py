"""Rows as TensorBoard events."""

from __future__ import annotations

import contextlib
import io
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_float, as_floats
from rlmetrics._base.checks import import_optional
from rlmetrics.sinks._files import FileSink, Label, Position, append, as_path
from rlmetrics.sinks._rows import Cell, Row, json_text, to_utf8

Fields = dict[str, object]  # The keyword arguments of a protobuf message.

_OWN_FILE = re.compile(r"events\.out\.tfevents\.[0-9]{10}\.[0-9]{9}\.[0-9]+\.rlmetrics")
_KINDS = {"simple_value": "scalar", "histo": "histogram", "tensor": "text"}
_BINS = 30
_MARKDOWN = re.compile(
    r"[\\`*\[<>&#~\t\r\n]"  # Markup, or spacing that HTML would lose.
    r"|  "
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore that is not inside a word.
    r"|^(?:\s|[+-]\s|--|[0-9]+\.\s)"  # An indent, a list or a rule.
)


class TensorBoard(FileSink):
    """A sink that writes numbers as scalars, arrays as histograms and strings as text.

    Scalars are float32, and a histogram has the finite values of its array. TensorBoard shows only
    one kind of value under a tag, so a name that changes its kind gets another, as `q (histogram)`.
    It writes in the calling thread, so that a full disk surfaces in time to keep the row.

    Args:
        folder: A local folder for the event files of one run, which is made at the first row.
            Other writers' files in it are never changed.

    Raises:
        ImportError: If the `tensorboard` extra is not installed.

    >>> import tempfile
    >>> from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     TensorBoard(folder)({"loss": 0.5, "td_error": [0.1, -0.3]}, 100)
    ...     events = EventAccumulator(folder).Reload()
    >>> [(scalar.step, scalar.value) for scalar in events.Scalars("loss")]
    [(100, 0.5)]
    >>> events.Tags()["histograms"]
    ['td_error']
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(as_path("folder", folder))
        _module("compat.proto.event_pb2")  # A missing extra should fail here, not at the first row.
        self._rewound_to: int | None = None  # A rewind that the next file must announce.

    def _own_files(self) -> list[Path]:
        return sorted(file for file in self._path.glob("*") if _OWN_FILE.fullmatch(file.name))

    def _scan(self) -> Iterator[tuple[Path, int, int, Label]]:
        self._kinds: dict[str, str] = {}  # That of each tag's first value.
        for file in self._own_files():
            for start, stop, event in _read_events(file):
                for value in event.summary.value:
                    self._kinds.setdefault(value.tag, value.WhichOneof("value"))
                if event.WhichOneof("what") in ("summary", None):  # A row may have no values.
                    yield file, start, stop, event.step

    def _write(self, row: Row, step: int) -> None:
        values = []
        for name, value in row.items():
            if fields := _summary_value(value):
                values.append({"tag": self._tag(name, kind=next(iter(fields))), **fields})
        data = _framed(step=step, summary={"value": values})
        if self._file is None or not self._file.exists() or self._file.stat().st_size == 0:
            data = self._opening() + data
        self._file = self._file or self._next_file()
        append(self._file, data)
        self._rewound_to = None

    def _tag(self, name: str, kind: str) -> str:
        tag = to_utf8(name).decode()
        while self._kinds.setdefault(tag, kind) != kind:
            tag += f" ({_KINDS[kind]})"
        return tag

    def _opening(self) -> bytes:
        """Return the version of the format, and a restart marker if one is due.

        The marker makes a running TensorBoard forget the points from its step on. One of its
        readers ignores the first marker of a run, so a new folder gets one that purges nothing.
        """
        version = _framed(file_version="brain.Event:2")
        if self._rewound_to is not None:
            step = max(self._rewound_to, self._contents().greatest_step) + 1  # It spares each row.
        elif any(file.is_file() and file.stat().st_size for file in self._path.glob("*tfevents*")):
            return version
        else:
            step = 0
        return version + _framed(step=step, session_log={"status": "START"})

    def _next_file(self) -> Path:
        """TensorBoard reads files in the order of their names, whatever two hosts' clocks say."""
        stamp = time.time_ns()
        for file in self._own_files():
            stamp = max(stamp, int("".join(file.name.split(".")[3:5])) + 1)
        seconds, nanoseconds = divmod(stamp, 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{os.getpid()}.rlmetrics"
        return self._path / name

    def _rewind(self, step: int, position: Position | None) -> None:
        self._file = None  # A running TensorBoard follows a new file, but not a rewritten one.
        super()._rewind(step, position)
        if self._rewound_to is not None:  # One marker will serve an earlier rewind too.
            step = min(step, self._rewound_to)
        self._rewound_to = step


def _module(name: str) -> Any:
    return import_optional(f"tensorboard.{name}", extra="tensorboard")


def _read_events(path: Path) -> Iterator[tuple[int, int, Any]]:
    """Yield each event after its start and stop, up to the first that is torn or damaged."""
    parse = _module("compat.proto.event_pb2").Event.FromString
    stub = _module("compat.tensorflow_stub")
    # This is what `RawEventFileLoader` reads with. That would import TensorFlow if there is one,
    # hold 16 MB at a time, and not tell where each event ends.
    reader = stub.pywrap_tensorflow.PyRecordReader_New(str(path))
    ends = contextlib.suppress(stub.errors.OutOfRangeError, stub.errors.DataLossError)
    with open(path, "rb") as file, ends:
        reader.file_handle = file
        while True:
            start = file.tell()
            reader.GetNext()
            yield start, file.tell(), parse(reader.record())


def _framed(**fields: object) -> bytes:
    """Return an event as it is written to a file."""
    event = _module("compat.proto.event_pb2").Event(wall_time=time.time(), **fields)
    buffer = io.BytesIO()
    _module("summary.writer.record_writer").RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def _summary_value(value: Cell) -> Fields | None:
    """Return the fields of a `Summary.Value`, less its tag, or None if there is nothing to show."""
    if value is None:
        return None
    if isinstance(value, list):
        value = json_text(value)
    if isinstance(value, str):
        return {
            "tensor": {"dtype": "DT_STRING", "string_val": [to_utf8(_as_literal(value))]},
            "metadata": {"plugin_data": {"plugin_name": "text"}},
        }
    if isinstance(value, np.ndarray):
        values = as_floats(value)
        finite = values[np.isfinite(values)]
        if finite.size == 0:
            return None
        return {"histo": _histogram(finite)}
    return {"simple_value": as_float(value)}


def _as_literal(text: str) -> str:
    """TensorBoard renders text as Markdown, which leaves a block of code as it is."""
    if not _MARKDOWN.search(text):
        return text
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"


def _histogram(values: Array) -> Fields:
    low = float(values.min())
    high = float(values.max())
    with np.errstate(all="ignore"):
        # Not np.histogram, which fails on a range that is too narrow or too wide to divide.
        fractions = np.linspace(0, 1, _BINS + 1)[1:]
        limits = low * (1 - fractions) + high * fractions
        limits = np.unique(limits.clip(low, high))  # Rounding may pass an end, or repeat a limit.
        total = float(values.sum())
        total_of_squares = float(np.square(values).sum())
    counts = np.bincount(limits.searchsorted(values), minlength=len(limits))
    return {
        "min": low,
        "max": high,
        "num": len(values),
        "sum": total,
        "sum_squares": total_of_squares,
        "bucket_limit": limits.tolist(),
        "bucket": counts.tolist(),
    }
