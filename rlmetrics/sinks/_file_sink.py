"""What CSV, JSONL and TensorBoard share: they know which rows their files hold, and can go back."""

import abc
import math
import os
import stat
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, SupportsInt

from rlmetrics._base.checks import whole_number
from rlmetrics._stateful import files
from rlmetrics._stateful.locks import Lock
from rlmetrics.sinks._rows import Row, as_cell, read_row, warn_left_out
from rlmetrics.trees import Tree


class UnsafeLogError(ValueError):
    """A log cannot be continued until someone mends it. The row itself is fine."""


class Record(NamedTuple):
    """A stretch of a file."""

    size: int
    step: int | None = None  # None for what is not a row, such as a header.
    fault: str | None = None  # Set if no reader could use it: the warning to give, or "" for none.


class Tally(NamedTuple):
    """How many rows a log has, and a checksum of their steps by which to know them again."""

    rows: int = 0
    checksum: int = 0

    def plus(self, step: int) -> "Tally":
        return Tally(self.rows + 1, zlib.crc32(b"%x," % step, self.checksum))


class SavedStep(int):
    """A step to rewind to, with the rows that the log had at the time.

    It is an `int` so that it passes through a subclass's own `rewind(step)`.
    """

    tally: Tally | None = None


class Survey(NamedTuple):
    """What the files held when they had this fingerprint."""

    fingerprint: tuple[int, ...] | None
    tally: Tally = Tally()
    last_step: int | None = None
    has_fault: bool = False


class FileSink(abc.ABC):
    """A sink that appends one record for each row.

    It reads its files before its first change, and again only if they are not as it left them. So
    a call that is cut short at any point leaves nothing to repair: the next one looks again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._warned: set[str] = set()
        self._lock = Lock(type(self).__name__)
        self._forget()

    def _forget(self) -> None:
        """Start as a new sink would, as a copy must."""
        self._pid = os.getpid()
        self._known: Survey | None = None
        self._started = False

    @abc.abstractmethod
    def _files(self) -> list[Path]:
        """The files that hold the log, oldest first."""

    @abc.abstractmethod
    def _records(self, file: Path) -> Iterator[Record]:
        """Cut a file into records. Raise `UnsafeLogError` if it cannot be continued."""

    @abc.abstractmethod
    def _write(self, row: Row, step: int) -> None:
        """Add a row to the log, which is ready for it."""

    def _convert(self, value: Any) -> Any:
        """A value as `_write` takes it, or a `TypeError` if the format cannot hold it."""
        return as_cell(value)

    def _prepare(self) -> Survey:
        """Make the log ready for a row."""
        return self._survey()

    def _watched(self) -> Path:
        """The path whose change shows that the log has changed."""
        return self._path

    def _set_aside(self, file: Path, spans: list[range], has_fault: bool) -> None:
        files.set_aside(file, spans)

    def __call__(self, row: Tree, step: SupportsInt) -> None:
        """Write one row, which may be nested. It is flushed when the call returns."""
        flat, left_out = read_row(row, self._convert)
        step = whole_number("step", step)
        with self._own_lock():
            known = self._prepare()
            if not self._started:
                self._started = True
                self._warn_if_earlier(step, known.last_step)
            try:
                self._write(flat, step)
            except OSError:
                # A write that was undone changed only the time, so a retry need not read the file.
                before, after = known.fingerprint, self._fingerprint()
                if before and after and before[:2] == after[:2]:
                    self._known = known._replace(fingerprint=after)
                raise
            self._known = Survey(self._fingerprint(), known.tally.plus(step), step)
        warn_left_out(self, left_out, self._warned)

    def rewind(self, step: SupportsInt) -> None:
        """Move the rows after `step` to a `.dropped` file beside the log."""
        tally, step = getattr(step, "tally", None), whole_number("step", step)
        with self._own_lock():
            self._rewind(step, tally)
            self._started = True

    def close(self) -> None:  # noqa: B027
        """Do nothing: the file is only open while a row is written."""

    def _own_lock(self) -> Lock:
        if self._pid != os.getpid():  # A fork is a copy too.
            self._forget()
        return self._lock.unheld()

    def _tally(self) -> Tally:
        with self._own_lock():
            return self._survey().tally

    def _survey(self) -> Survey:
        fingerprint = self._fingerprint()
        if self._known is None or self._known.fingerprint != fingerprint:
            self._known, tally, last_step, has_fault = None, Tally(), None, False
            for file in self._files():
                for _, step, fault in self._records(file):
                    has_fault |= fault is not None
                    if step is not None:
                        tally, last_step = tally.plus(step), step
            self._known = Survey(fingerprint, tally, last_step, has_fault)
        return self._known

    def _rewind(self, last_step: float, saved: Tally | None) -> float:
        """Set faults and later rows aside, and return the greatest step that stays.

        If the log still begins with the `saved` rows, exactly those stay, whatever their steps.
        """
        self._known, tally, greatest, greatest_read = None, Tally(), -math.inf, -math.inf
        later, faults = dict[Path, list[range]](), list[tuple[Path, range, str]]()
        for file in self._files():
            start = 0
            for size, step, fault in self._records(file):
                span, start = range(start, start + size), start + size
                if fault is not None:
                    faults.append((file, span, fault))
                if step is None:
                    continue
                if tally == saved or step > last_step:
                    _join(later.setdefault(file, []), span)
                else:
                    greatest = max(greatest, step)
                if tally != saved:
                    tally, greatest_read = tally.plus(step), max(greatest_read, step)
                    if tally == saved:
                        later, greatest = {}, greatest_read
        for file, span, _ in faults:
            later.setdefault(file, []).append(span)
        for file, spans in later.items():
            self._set_aside(file, sorted(spans, key=lambda span: span.start), bool(faults))
        for file, _, fault in faults:
            if fault:
                dropped = files.dropped_path(file).name
                warnings.warn(f"In {file}, {fault}. It has been moved to {dropped}.", stacklevel=4)
        return greatest

    def _fingerprint(self) -> tuple[int, ...] | None:
        try:
            status = self._watched().stat()
        except FileNotFoundError:
            return None
        is_stream = not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
        return () if is_stream else (status.st_ino, status.st_size, status.st_mtime_ns)

    def _warn_if_earlier(self, step: int, last_step: int | None) -> None:
        if last_step is not None and step < last_step:
            warnings.warn(
                f"{self._path} ends at step {last_step}, and this run starts at step {step}, so "
                "its curves will double back. Resume with Logger.load_state_dict, start over with "
                "Logger.rewind(-1), or log to another place.",
                stacklevel=3,
            )

    def __getstate__(self) -> dict[str, Any]:
        """It names no private class. The path is text, since `Path` moves between Pythons."""
        return vars(self) | {"_path": str(self._path), "_lock": None, "_known": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _path=Path(state["_path"]), _lock=Lock(type(self).__name__))
        self._forget()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._path)!r})"


def _join(spans: list[range], span: range) -> None:
    """Append `span`, as part of the last one if they touch, so that a long log needs few."""
    start = spans.pop().start if spans and spans[-1].stop == span.start else span.start
    spans.append(range(start, span.stop))
