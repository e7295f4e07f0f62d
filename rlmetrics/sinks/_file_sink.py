"""What CSV, JSONL and TensorBoard share: they know which rows their files hold, and can go back."""

from __future__ import annotations

import abc
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, SupportsInt

from rlmetrics._base.checks import whole_number
from rlmetrics._engine.lock import Lock, watch_forks
from rlmetrics.sinks import _files as files
from rlmetrics.sinks._rows import Row, as_cell, convert_row, warn_left_out
from rlmetrics.sinks._segments import (
    Cut,
    Log,
    Position,
    Segment,
    cut_after_position,
    cut_after_step,
    position_of,
)
from rlmetrics.trees import Tree


class UnsafeLogError(ValueError):
    """A log cannot be continued until someone mends it. The row itself is fine."""


class FileStatus(NamedTuple):
    """Enough of `os.stat` to notice that someone else has changed a file."""

    inode: int
    size: int
    modified: int


# A pipe or a device has no past that could change.
_STREAM = FileStatus(inode=0, size=0, modified=0)


class Contents(NamedTuple):
    """What a log held when its file had this status."""

    status: FileStatus | None  # None if there was no file.
    end: Position
    last_step: int | None
    is_damaged: bool = False


class FileSink(abc.ABC):
    """A sink that appends one segment for each row.

    It reads its files before its first change, and again only if they are not as it left them. So
    a call that is cut short at any point leaves nothing to repair: the next one looks again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._warned: set[str] = set()
        self._set_up()

    def _set_up(self) -> None:
        """Make what a pickle leaves out."""
        self._lock = Lock(type(self).__name__)
        self._forget_files()
        watch_forks(self)

    def _forget_files(self) -> None:
        """Know as little of the files as a new sink does. A copy must, since they may change."""
        self._cached_contents: Contents | None = None
        # True after a row or a rewind. Only a first row can warn of its step.
        self._started = False

    def _after_fork(self) -> None:
        self._forget_files()

    # What each format provides.

    @abc.abstractmethod
    def _files(self) -> list[Path]:
        """Return the files that hold the log, oldest first."""

    @abc.abstractmethod
    def _segments(self, file: Path) -> Iterator[Segment]:
        """Cut a file into segments. Raise `UnsafeLogError` if it cannot be continued."""

    @abc.abstractmethod
    def _write(self, row: Row, step: int) -> None:
        """Add a row of converted values to the log, which is ready for it."""

    # What a format may change.

    def _convert(self, value: object) -> object:
        """Return a value as `_write` takes it. Raise `TypeError` if the format cannot hold it."""
        return as_cell(value)

    def _prepare(self) -> Contents:
        """Make the log ready for a row."""
        return self._contents()

    def _last_step_shown(self, contents: Contents) -> int | None:
        """Return the step at which a reader of the log sees it end."""
        return contents.last_step

    def _watched_path(self) -> Path:
        """Return the path whose change shows that the log has changed."""
        return self._path

    def _set_aside(self, cut: Cut) -> None:
        for file, spans in cut.spans.items():
            files.set_aside(file, spans)

    # Writing.

    def __call__(self, row: Tree, step: SupportsInt) -> None:
        """Write one row. It has reached the operating system when the call returns.

        Args:
            row: Names and values, nested or flat. A value that the format cannot hold is left
                out, with one warning for each name.
            step: The step that the row belongs to.

        Raises:
            OSError: If the write fails. It is undone, so the call can be made again.
            ValueError: If the log cannot be continued as it is. The message names the cause.

        >>> import pathlib, tempfile
        >>> from rlmetrics import JSONL
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "log.jsonl")
        ...     JSONL(path)({"eval": {"return": 9}}, 100)
        ...     print(path.read_text(), end="")
        {"step": 100, "eval/return": 9}
        """
        converted, left_out = convert_row(row, self._convert)
        step = whole_number("step", step)
        with self._lock.not_nested():
            before = self._prepare()
            if not self._started:
                self._started = True
                self._warn_if_earlier(step, self._last_step_shown(before))
            try:
                self._write(converted, step)
            except OSError:
                self._keep_if_undone(before)
                raise
            self._cached_contents = Contents(self._file_status(), before.end.after(step), step)
        warn_left_out(self, left_out, self._warned)

    def _keep_if_undone(self, before: Contents) -> None:
        """A write that was undone changed only the file's time, so a retry need not read it."""
        old = before.status
        new = self._file_status()
        if old is None or new is None:
            return
        if old.inode == new.inode and old.size == new.size:
            self._cached_contents = before._replace(status=new)

    def _warn_if_earlier(self, step: int, last_step: int | None) -> None:
        if last_step is not None and step < last_step:
            warnings.warn(
                f"{self._path} ends at step {last_step}, and this run starts at step {step}, so "
                "its curves will double back. Resume with Logger.load_state_dict, start over with "
                "Logger.rewind(-1), or log to another place.",
                stacklevel=3,
            )

    def close(self) -> None:  # noqa: B027
        """Do nothing: a file is open only while a row is written, so the sink stays usable.

        >>> import pathlib, tempfile
        >>> from rlmetrics import CSV
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "log.csv")
        ...     sink = CSV(path)
        ...     sink.close()
        ...     sink({"loss": 0.5}, 100)
        ...     path.read_text().split()
        ['step,loss', '100,0.5']
        """

    # Going back.

    def rewind(self, step: SupportsInt) -> None:
        """Move the rows after `step` to a `.dropped` file beside the log.

        Args:
            step: The greatest step that stays. -1 starts the log over.

        Raises:
            ValueError: If the log cannot be continued as it is. The message names the cause.

        >>> import pathlib, tempfile
        >>> from rlmetrics import CSV
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sink = CSV(pathlib.Path(folder, "log.csv"))
        ...     sink({"loss": 0.5}, 100)
        ...     sink({"loss": 0.25}, 200)
        ...     sink.rewind(100)
        ...     for path in sorted(pathlib.Path(folder).iterdir()):
        ...         print(path.name, path.read_text().split())
        log.csv ['step,loss', '100,0.5']
        log.csv.dropped ['200,0.25']
        """
        last_step = whole_number("step", step)
        with self._lock.not_nested():
            self._rewind(last_step, position_of(step))
            self._started = True

    def _rewind(self, last_step: float, saved: Position | None) -> Cut:
        """Go back to `saved` if the log has that position, or else to `last_step`.

        Damage is moved out either way.
        """
        self._cached_contents = None
        cut = None
        if saved is not None:
            cut = cut_after_position(self._read_log(), saved)
        if cut is None:
            cut = cut_after_step(self._read_log(), last_step)
        self._set_aside(cut)
        for file, segment in cut.damage:
            if segment.warning:
                dropped = files.dropped_path(file).name
                message = f"In {file}, {segment.warning}. It has been moved to {dropped}."
                warnings.warn(message, stacklevel=4)
        return cut

    # Reading.

    def _end_position(self) -> Position:
        """Return where the log ends now. A `Logger` asks, to know whether a row has arrived."""
        with self._lock.not_nested():
            return self._contents().end

    def _contents(self) -> Contents:
        status = self._file_status()
        if self._cached_contents is None or self._cached_contents.status != status:
            # Reading also resets what a format knows, so an interrupt must force another reading.
            self._cached_contents = None
            self._cached_contents = self._read_contents(status)
        return self._cached_contents

    def _read_contents(self, status: FileStatus | None) -> Contents:
        end = Position()
        last_step = None
        is_damaged = False
        for _, segments in self._read_log():
            for segment in segments:
                if segment.is_damaged:
                    is_damaged = True
                if segment.step is not None:
                    end = end.after(segment.step)
                    last_step = segment.step
        return Contents(status, end, last_step, is_damaged)

    def _read_log(self) -> Log:
        return [(file, self._segments(file)) for file in self._files()]

    def _file_status(self) -> FileStatus | None:
        try:
            status = self._watched_path().stat()
        except FileNotFoundError:
            return None
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            return FileStatus(status.st_ino, status.st_size, status.st_mtime_ns)
        return _STREAM

    def __getstate__(self) -> dict[str, Any]:
        """Name no private class. The path is text, since `Path` moves between Pythons."""
        return vars(self) | {"_path": str(self._path), "_lock": None, "_cached_contents": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._path = Path(state["_path"])
        self._set_up()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._path)!r})"
