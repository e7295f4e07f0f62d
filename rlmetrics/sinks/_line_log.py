"""What CSV and JSONL share: safe appends to a file of lines, and going back after a resume."""

import abc
import codecs
import os
import stat
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlmetrics._base import files
from rlmetrics._base.checks import whole_number
from rlmetrics.sinks._rows import UnsafeLogError, read_row, warn_if_earlier

LINE_ENDS = (b"\n", b"\r")

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Record(NamedTuple):
    """A stretch of the file, exactly as it stands there."""

    raw: bytes
    step: int | None = None  # None for a header or a blank line.
    torn: bool = False  # The end of the file, where a kill cut a row short.


class LineLog(abc.ABC):
    """A sink that appends one record for each row.

    It reads the file once, before its first change, and again only if something else changes it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = files.as_path("path", path)
        self._lock = threading.RLock()
        self._seen: tuple[int, ...] | None = None  # The file as this sink left it.
        self._last_step: int | None = None  # The file's last step, until the first row is written.
        self._line_end = b"\n"
        self._started = False

    @abc.abstractmethod
    def _parse(self, lines: Iterator[tuple[int, bytes]]) -> Iterator[Record]:
        """Cut numbered lines into records. Raise `self._refusal` if they cannot be continued."""

    @abc.abstractmethod
    def _write(self, row: dict[str, Any], step: int) -> None:
        """Add a row to the file, which is ready for it."""

    def __call__(self, row: Any, step: int) -> None:
        """Write one row, which may be nested. It is flushed when the call returns."""
        flat, step = read_row(row, step)
        with self._lock:
            if self._seen is None or self._seen != self._fingerprint():
                self._tidy(None)
                self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._started:
                self._started = True
                warn_if_earlier(step, self._last_step, self._path)
            before, self._seen = self._seen, None
            try:
                self._write(flat, step)
            except OSError:
                # A write that was undone changed only the time, so a retry need not read the file.
                after = self._fingerprint()
                self._seen = after if before and after and before[:2] == after[:2] else None
                raise
            self._seen = self._fingerprint()

    def rewind(self, step: int) -> None:
        """Move the rows after `step` to `<file>.dropped`."""
        step = whole_number("step", step)
        with self._lock:
            self._tidy(step)
            self._started = True

    def close(self) -> None:  # noqa: B027
        """Do nothing: the file is only open while a row is written."""

    def _fingerprint(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        regular = stat.S_ISREG(status.st_mode)
        return (status.st_ino, status.st_size, status.st_mtime_ns) if regular else ()

    def _tidy(self, last_step: int | None) -> None:
        """Check the whole file, and only then set aside a torn end and rows after `last_step`."""

        def stays(record: Record) -> bool:
            late = last_step is not None and record.step is not None and record.step > last_step
            return not (late or record.torn)

        self._seen = self._last_step = None
        dropped = []
        for record in self._records():
            if not stays(record):
                dropped.append(record)
            elif record.step is not None:
                self._last_step = record.step
        if dropped:
            torn = dropped[-1].torn
            drop = b"".join(record.raw for record in dropped) + (self._line_end if torn else b"")
            kept = (record.raw for record in self._records() if stays(record))
            files.set_aside(self._path, keep=kept, drop=drop)
            if torn:
                warnings.warn(
                    f"The last line of {self._path} had no line end, as if a run was killed while "
                    f"writing it. It has been moved to {self._path.name}.dropped.",
                    stacklevel=3,
                )
        self._seen = self._fingerprint()

    def _records(self) -> Iterator[Record]:
        return self._parse(enumerate(self._lines(), 1))

    def _lines(self) -> Iterator[bytes]:
        self._line_end = b"\n"
        if not self._path.is_file():  # Missing, or a pipe or a device, which has no past.
            return
        # Latin-1 maps bytes one to one, and lets the io module find all three kinds of line end.
        with open(self._path, encoding="latin-1", newline="") as file:
            for number, text in enumerate(file, 1):
                line = text.encode("latin-1")
                if number == 1:
                    if line.startswith(_WIDE_MARKS) or (b"\0" in line[:4] and line.strip(b"\0")):
                        raise self._refusal("its encoding is UTF-16 or UTF-32, not UTF-8")
                    self._line_end = line[len(line.rstrip(b"\r\n")) :] or b"\n"
                yield line

    def _decode(self, number: int, raw: bytes) -> str:
        """The text of a record that starts on line `number`, without its line end."""
        try:
            return raw.decode("utf-8-sig" if number == 1 else "utf-8").rstrip("\r\n")
        except UnicodeDecodeError:
            raise self._refusal(f"the encoding of line {number} is not UTF-8") from None

    def _encode(self, text: str) -> bytes:
        return text.encode("utf-8", "backslashreplace") + self._line_end

    def _refusal(self, cause: str) -> UnsafeLogError:
        return UnsafeLogError(
            f"Cannot continue {self._path}: {cause}. The file is unchanged. "
            "Mend it, or log to another path."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._path)!r})"
