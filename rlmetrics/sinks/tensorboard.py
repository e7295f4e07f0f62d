"""Rows as TensorBoard events."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_float, as_floats
from rlmetrics._base.checks import import_optional
from rlmetrics._stateful import files
from rlmetrics.sinks._events import frame, frames
from rlmetrics.sinks._file_sink import FileSink, Record, Tally
from rlmetrics.sinks._rows import Row

_OWN_FILE = re.compile(r"events\.out\.tfevents\.[0-9]{10}\.[0-9]{9}\.[0-9]+\.rlmetrics")
# Markup, an underscore that is not inside a word, spacing that HTML would lose, or a list or rule.
_MARKDOWN = re.compile(
    r"[\\`*\[<>&#~\t\r\n]|(?<![^\W_])_|_(?![^\W_])|  |^(?:\s|[+-]\s|--|[0-9]+\.\s)"
)
_ESCAPE = "backslashreplace"
_BINS = 30


class TensorBoard(FileSink):
    """Writes numbers as scalars, arrays as histograms of their finite values, strings as text.

    It writes in the calling thread. TensorBoard's own writer has a thread of its own, from which a
    full disk would surface too late to keep the row.

    >>> def show(folder):  # It needs the `tensorboard` extra.
    ...     TensorBoard(folder)({"loss": 0.5, "td_error": [0.1, -0.3], "phase": "warm-up"}, 100)
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(files.as_path("folder", folder))
        _event_type()

    def _forget(self) -> None:
        super()._forget()
        self._file: Path | None = None
        self._rewound_to: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_file": None}

    def _files(self) -> list[Path]:
        return sorted(file for file in self._path.glob("*") if _OWN_FILE.fullmatch(file.name))

    def _watched(self) -> Path:
        return self._file or self._path

    def _records(self, file: Path) -> Iterator[Record]:
        parse = _event_type().FromString
        errors = import_optional("google.protobuf.message", extra="tensorboard")
        for size, data, damage in frames(file):
            try:
                event = None if data is None else parse(data)
            except errors.DecodeError:
                event, damage = None, "a record is not an event"
            if event is None:
                yield Record(size, fault=damage)
            else:
                is_row = event.WhichOneof("what") in ("summary", None)
                yield Record(size, event.step if is_row else None)

    def _write(self, row: Row, step: int) -> None:
        event = _event_type()(wall_time=time.time(), step=step)
        for name, value in row.items():
            _add_value(event.summary, name.encode(errors=_ESCAPE).decode(), value)
        if self._file is None or not self._file.exists():
            self._file, self._rewound_to = self._start_file(), None
        files.append(self._file, frame(event.SerializeToString()))

    def _warn_if_earlier(self, step: int, last_step: int | None) -> None:
        newest = max(self._path.glob("*tfevents*"), default=None)
        if newest and not _OWN_FILE.fullmatch(newest.name):
            for record in self._records(newest):
                last_step = last_step if record.step is None else record.step
        super()._warn_if_earlier(step, last_step)

    def _start_file(self) -> Path:
        self._path.mkdir(parents=True, exist_ok=True)
        event = _event_type()
        events = [event(wall_time=time.time(), file_version="brain.Event:2")]
        # A START marker makes a running TensorBoard forget the points from its step on. One of its
        # readers ignores the first marker of a run, so a new folder gets one that purges nothing.
        if self._rewound_to is not None or not any(self._path.glob("*tfevents*")):
            first = 0 if self._rewound_to is None else self._rewound_to + 1
            events.append(event(step=first, session_log={"status": "START"}))
        # TensorBoard reads files in the order of their names, whatever the clocks of two hosts say.
        taken = (int("".join(file.name.split(".")[3:5])) + 1 for file in self._files())
        seconds, nanoseconds = divmod(max([time.time_ns(), *taken]), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{os.getpid()}.rlmetrics"
        try:
            files.append(self._path / name, b"".join(frame(e.SerializeToString()) for e in events))
        except OSError:
            (self._path / name).unlink(missing_ok=True)
            raise
        return self._path / name

    def _rewind(self, last_step: float, saved: Tally | None) -> float:
        greatest = super()._rewind(last_step, saved)
        step = last_step if self._rewound_to is None else min(last_step, self._rewound_to)
        # The marker must spare every row that stays.
        self._file, self._rewound_to = None, int(max(step, greatest))
        return greatest


def _event_type() -> Any:
    return import_optional("tensorboard.compat.proto.event_pb2", extra="tensorboard").Event


def _add_value(summary: Any, tag: str, value: Any) -> None:
    if isinstance(value, str):
        text = {"dtype": "DT_STRING", "string_val": [_literal(value).encode(errors=_ESCAPE)]}
        summary.value.add(tag=tag, tensor=text, metadata={"plugin_data": {"plugin_name": "text"}})
    elif isinstance(value, np.ndarray):
        values = as_floats(value)
        finite = values[np.isfinite(values)]
        if len(finite):
            summary.value.add(tag=tag, histo=_histogram(finite))
    elif value is not None:
        summary.value.add(tag=tag, simple_value=as_float(value))


def _literal(text: str) -> str:
    """TensorBoard renders text as Markdown, which leaves a block of code as it is."""
    if not _MARKDOWN.search(text):
        return text
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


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
