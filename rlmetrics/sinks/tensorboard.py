"""Rows as TensorBoard events."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlmetrics._base.checks import import_optional
from rlmetrics.sinks import _files as files
from rlmetrics.sinks._event_values import summary_value
from rlmetrics.sinks._events import frame, read_frames
from rlmetrics.sinks._file_sink import Contents, FileSink
from rlmetrics.sinks._rows import Row, to_utf8
from rlmetrics.sinks._segments import Cut, Position, Segment

_ANY_EVENT_FILE = "*tfevents*"
_OWN_FILE = re.compile(
    r"events\.out\.tfevents\.(?P<seconds>[0-9]{10})\.(?P<nanoseconds>[0-9]{9})\.[0-9]+\.rlmetrics"
)


class TensorBoard(FileSink):
    """A sink that writes numbers as scalars, arrays as histograms and strings as text.

    Scalars are float32, and a histogram has the finite values of its array. It writes in the
    calling thread. TensorBoard's own writer has a thread of its own, from which a full disk would
    surface too late to keep the row.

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
        super().__init__(files.as_path("folder", folder))
        _event_class()  # A missing extra should fail here, and not at the first row.

    def _forget_files(self) -> None:
        super()._forget_files()
        self._file: Path | None = None  # The one that this sink is appending to.
        self._rewound_to: int | None = None  # A rewind that the next file must announce.

    def _files(self) -> list[Path]:
        return sorted(file for file in self._path.glob("*") if _OWN_FILE.fullmatch(file.name))

    def _watched_path(self) -> Path:
        return self._file or self._path

    def _segments(self, file: Path) -> Iterator[Segment]:
        parse = _event_class().FromString
        decode_error = import_optional("google.protobuf.message", extra="tensorboard").DecodeError
        for size, data, warning in read_frames(file):
            if data is None:
                yield Segment(size, is_damaged=True, warning=warning)
                continue
            try:
                event = parse(data)
            except decode_error:
                yield Segment(size, is_damaged=True, warning="a record is not an event")
                continue
            # A row with no values has no summary.
            if event.WhichOneof("what") in ("summary", None):
                yield Segment(size, event.step)
            else:
                yield Segment(size)

    def _write(self, row: Row, step: int) -> None:
        event = _event_class()(wall_time=time.time(), step=step)
        for name, value in row.items():
            fields = summary_value(value)
            if fields is not None:
                event.summary.value.add(tag=to_utf8(name).decode(), **fields)
        if self._file is None or not self._file.exists():
            self._file = self._start_file()
            self._rewound_to = None
        files.append(self._file, frame(event.SerializeToString()))

    def _start_file(self) -> Path:
        self._path.mkdir(parents=True, exist_ok=True)
        data = b"".join(frame(event.SerializeToString()) for event in self._opening_events())
        file = self._path / self._next_file_name()
        try:
            files.append(file, data)
        except OSError:
            file.unlink(missing_ok=True)
            raise
        return file

    def _opening_events(self) -> list[Any]:
        """Return the version of the format, and a restart marker if one is due.

        The marker makes a running TensorBoard forget the points from its step on. One of its
        readers ignores the first marker of a run, so a new folder gets one that purges nothing.
        """
        new_event = _event_class()
        events = [new_event(wall_time=time.time(), file_version="brain.Event:2")]
        if self._rewound_to is not None:
            events.append(new_event(step=self._rewound_to + 1, session_log={"status": "START"}))
        elif not any(self._path.glob(_ANY_EVENT_FILE)):
            events.append(new_event(step=0, session_log={"status": "START"}))
        return events

    def _next_file_name(self) -> str:
        """TensorBoard reads files in the order of their names, whatever two hosts' clocks say."""
        stamp = time.time_ns()
        for file in self._path.glob("*"):
            if match := _OWN_FILE.fullmatch(file.name):
                taken = int(match["seconds"]) * 10**9 + int(match["nanoseconds"])
                stamp = max(stamp, taken + 1)
        seconds, nanoseconds = divmod(stamp, 10**9)
        return f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{os.getpid()}.rlmetrics"

    def _last_step_shown(self, contents: Contents) -> int | None:
        """If another writer made the newest file, its last step is the one that counts."""
        last_step = contents.last_step
        newest = max(self._path.glob(_ANY_EVENT_FILE), default=None)
        if newest is not None and not _OWN_FILE.fullmatch(newest.name):
            for segment in self._segments(newest):
                if segment.step is not None:
                    last_step = segment.step
        return last_step

    def _rewind(self, last_step: float, saved: Position | None) -> Cut:
        cut = super()._rewind(last_step, saved)
        if self._rewound_to is not None:  # One marker will serve an earlier rewind too.
            last_step = min(last_step, self._rewound_to)
        # The marker must spare every row that stays.
        self._rewound_to = int(max(last_step, cut.greatest_kept_step))
        self._file = None
        return cut

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_file": None}


def _event_class() -> Any:
    return import_optional("tensorboard.compat.proto.event_pb2", extra="tensorboard").Event
