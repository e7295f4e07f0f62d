"""Logs in files: how they are read, appended to and rewound, so that no crash leaves half of it."""

from __future__ import annotations

import abc
import codecs
import contextlib
import json
import math
import os
import re
import shutil
import stat
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsInt

import numpy as np

from rlmetrics._base.checks import describe, whole_number
from rlmetrics._engine.lock import Lock
from rlmetrics.sinks._rows import Row, as_cell, as_json, to_utf8, written_row
from rlmetrics.trees import Tree

LONGEST_LINE = 64 * 2**20
LINE_ENDS = (b"\r\n", b"\n", b"\r")

# `Path` makes one slash of two. A single letter before the colon is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:[/\\]")
_CHUNK = 2**16  # How many bytes are copied, or items of a value measured, at a time.
_LONGEST_NUMBER = 32  # In bytes, with all that may stand around it.

# What some bytes of a log are: a row, by its step; the header; a last row that a kill has cut
# short; or None for anything else, such as a comment.
Label = int | Literal["header", "torn"] | None
Line = tuple[int, bytes, str]  # Its number, its bytes and its text.


class UnsafeLogError(ValueError):
    """A log cannot be continued until someone mends it. The row itself is fine."""


# A point in a log: the count of rows before it, and a checksum of their steps.
Position = tuple[int, int]


class SavedStep(int):
    """A step to rewind to, with the position at which the log ended when it was saved.

    It is an `int` so that it passes through a subclass's own `rewind(step)`.
    """

    position: Position


class Contents(NamedTuple):
    """What a log holds, up to some point."""

    end: Position = (0, 0)
    greatest_step: int = -1
    torn: range | None = None  # The bytes of a torn last row.

    def with_row(self, step: int) -> Contents:
        """Return what it holds after one more row."""
        rows, checksum = self.end
        end = rows + 1, zlib.crc32(b"%x," % step, checksum)
        return Contents(end, max(self.greatest_step, step))


class FileSink(abc.ABC):
    """A sink that appends each row to a file.

    It reads its files before its first change, and again only if they are not as it left them. So
    a call that is cut short at any point leaves nothing to repair: the next one looks again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: Path | None = None  # Where rows go now, if the path is a folder.
        self._lock = Lock(type(self).__name__)
        # What the log last held, under the status that its file then had. Empty if not known.
        self._last_seen: dict[object, Contents] = {}

    @abc.abstractmethod
    def _scan(self) -> Iterator[tuple[Path, int, int, Label]]:
        """Yield the file, start, stop and label of each part, and learn how to continue the log."""

    @abc.abstractmethod
    def _write(self, row: Row, step: int) -> None:
        """Add a row of cells to the log, which has been read."""

    def __call__(self, row: Tree, step: SupportsInt) -> None:
        """Write one row. It has reached the operating system when the call returns.

        Args:
            row: Names and values, nested or flat. An object that is no number, array, list or
                string is written as its text.
            step: The step that the row belongs to. It may be an earlier one.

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
        row = written_row(row)
        step = whole_number("step", step)
        with self._lock.not_nested():
            before = self._drop_torn_row()
            inode_and_size = self._status()[:2]
            try:
                self._write(row, step)
            except OSError:
                # A write that was undone changed only the file's time, so a retry need not read it.
                if self._status()[:2] == inode_and_size:
                    self._last_seen = {self._status(): before}
                raise
            self._last_seen = {self._status(): before.with_row(step)}

    def rewind(self, step: SupportsInt) -> None:
        """Move the rows after `step` to a new `.dropped` file beside the log.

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
        log.csv.dropped ['step,loss', '200,0.25']
        """
        position = step.position if isinstance(step, SavedStep) else None
        with self._lock.not_nested():
            self._rewind(whole_number("step", step), position)

    def close(self) -> None:  # noqa: B027
        """Do nothing: a file is open only while a row is written, so the sink stays usable.

        >>> from rlmetrics import CSV
        >>> CSV("log.csv").close()
        """

    def _rewind(self, step: int, position: Position | None) -> None:
        """Go back to `position` if the log has it, and otherwise to `step`."""
        kept, later = self._read(math.inf if position else step, position)
        if position and kept.end != position:
            kept, later = self._read(step)
        for file, spans in later.items():
            _set_aside(file, spans, self._header_end)
        self._drop_torn_row()  # It gets a file of its own, so that the other one can be read.

    def _contents(self) -> Contents:
        """Return what the log holds now. A `Logger` asks too, to know whether a row has arrived."""
        with self._lock:
            status = self._status()
            if status not in self._last_seen:
                self._last_seen = {status: self._read(math.inf)[0]}
            return self._last_seen[status]

    def _drop_torn_row(self) -> Contents:
        """Set aside a last row that is not whole, and return what the log holds then."""
        contents = self._contents()
        if contents.torn is None:
            return contents
        dropped = _set_aside(self._path, [contents.torn], self._header_end)
        warnings.warn(
            f"The last row of {self._path} is not whole, as if a run was killed while writing it. "
            f"It has been moved to {dropped.name}.",
            stacklevel=3,
        )
        return self._contents()

    def _read(
        self, last_step: float, position: Position | None = None
    ) -> tuple[Contents, dict[Path, list[range]]]:
        """Return what the log holds up to a step or a position, and the bytes of its other rows."""
        self._last_seen = {}  # Reading resets what a format knows, and may be interrupted.
        kept = Contents()
        later: dict[Path, list[range]] = {}
        self._header_end = 0  # The bytes before it go with any rows that are set aside.
        for file, start, stop, label in self._scan():
            if label is None:
                continue
            if label == "header":
                self._header_end = stop
            elif label == "torn":
                kept = kept._replace(torn=range(start, stop))
            elif label > last_step or kept.end == position:
                spans = later.setdefault(file, [])
                if spans and spans[-1].stop == start:  # Joined, so that a long log needs few.
                    start = spans.pop().start
                spans.append(range(start, stop))
            else:
                kept = kept.with_row(label)
        return kept, later

    def _status(self) -> tuple[int, ...]:
        """Return enough of `os.stat` to notice a change. A pipe has no past that could change."""
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self._file or self._path)
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                return status.st_ino, status.st_size, status.st_mtime_ns
        return ()

    def __getstate__(self) -> dict[str, Any]:
        """Name no private class. The path is text, since `Path` moves between Pythons."""
        rebuilt = dict.fromkeys(["_file", "_lock", "_last_seen"])
        return vars(self) | rebuilt | {"_path": str(self._path)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        FileSink.__init__(self, Path(state["_path"]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._path)!r})"


class TextSink(FileSink):
    """A log in one file of UTF-8 lines, which is continued with the line ends that it has."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(as_path("path", path))

    @abc.abstractmethod
    def _parse(self) -> Iterator[tuple[bytes, Label]]:
        """Yield all the bytes of the file, part by part, each with its label."""

    def _scan(self) -> Iterator[tuple[Path, int, int, Label]]:
        ends = set()
        last_end = b"\n"
        start = 0
        for data, label in self._parse():
            if data != codecs.BOM_UTF8:  # Alone, it is no line.
                last_end = line_end_of(data)
                ends.add(last_end)
            yield self._path, start, start + len(data), label
            start += len(data)
        self._line_end = next((end for end in LINE_ENDS if end in ends), b"\n")
        # What must go before the next row, if the last line has no end or only half of CRLF.
        self._missing_end = b"" if b"\n" in last_end else self._line_end.removeprefix(last_end)

    def _lines(self) -> Iterator[Line]:
        """Yield each line. A missing file or a pipe has none."""
        if not self._path.is_file():
            return
        # Latin-1 maps bytes one to one, and lets the io module find all three kinds of line end.
        with open(self._path, encoding="latin-1", newline="") as file:
            lines = iter(lambda: file.readline(LONGEST_LINE + 1).encode("latin-1"), b"")
            for number, data in enumerate(lines, 1):
                self._check_stored_size(number, len(data))
                errors = "strict" if data.endswith(LINE_ENDS) else "replace"  # It may be torn.
                try:
                    text = data.decode("utf-8-sig" if number == 1 else "utf-8", errors)
                except UnicodeDecodeError:
                    raise self._refusal(f"line {number} is not UTF-8", "Save it as UTF-8") from None
                yield number, data, text

    def _check_stored_size(self, number: int, size: int) -> None:
        if size > LONGEST_LINE:
            raise self._refusal(f"the row on line {number} is longer than 64 MiB")

    def _refusal(self, cause: str, advice: str = "Mend or remove that line") -> UnsafeLogError:
        return UnsafeLogError(
            f"Cannot continue {self._path}: {cause}. The file is unchanged. "
            f"{advice}, or log to another path."
        )

    def _encode(self, text: str) -> bytes:
        line = to_utf8(text) + self._line_end
        check_line_size(len(line))
        return line

    def _append(self, lines: bytes) -> None:
        append(self._path, self._missing_end + lines)
        self._missing_end = b""


def check_line_size(size: int) -> None:
    """Refuse a line that could not be read again."""
    if size > LONGEST_LINE:
        raise ValueError(
            "A row of a CSV or JSONL file may have at most 64 MiB, and this one needs more. Log a "
            "summary such as Stats or Quantiles, or save the large value in a file of its own."
        )


def check_row_size(row: Row) -> None:
    """Refuse a row that could overfill a line of either format, before its text takes memory."""
    size = _LONGEST_NUMBER * len(row) + 2 * len(json.dumps("".join(row)))
    for value in row.values():
        if type(value) is not float and type(value) is not int:
            for more in _sizes(as_cell(value)):
                size += more
                check_line_size(size)
    check_line_size(size)


def _sizes(cell: Any) -> Iterator[int]:
    """Yield the most bytes that each slice of a cell may take."""
    if isinstance(cell, np.ndarray):
        yield 2 * np.cumprod(cell.shape[:-1]).sum()  # The brackets.
        if cell.size <= _CHUNK:  # Measuring costs as much as writing, so assume the worst.
            yield _LONGEST_NUMBER * cell.size
            return
        cell = cell.flat
    if isinstance(cell, str | list | np.flatiter):
        for start in range(0, len(cell), _CHUNK):
            text = json.dumps(as_json(cell[start : start + _CHUNK]))
            # A CSV doubles each quote, and may put an apostrophe before a sign.
            yield len(text) + sum(map(text.count, '"=+-@'))


def line_end_of(data: bytes) -> bytes:
    """Return the line end that `data` has, if any."""
    return data[len(data.rstrip(b"\r\n")) :]


def as_path(name: str, value: object) -> Path:
    """Return an absolute path, so that a later change of directory does not move the file."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got {describe(value)}.")
    if _URL.match(str(Path(value))) and not str(value).startswith("./"):
        raise ValueError(
            f"{name} must be a local path, got the URL {os.fspath(value)!r}. Write to a local "
            "folder and copy it there, or mount the storage."
        )
    return Path(value).expanduser().absolute()


def append(path: Path, data: bytes) -> None:
    """Hand all of `data` to the operating system, or leave the file as long as it was."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        size_before = os.fstat(file.fileno()).st_size
        try:
            while data:
                data = data[file.write(data) :]
        except BaseException:
            with contextlib.suppress(OSError):
                file.truncate(size_before)
            raise


def sync(path: Path) -> None:
    """Put a file, or the names in a folder, on the disk."""
    # Not every system can sync a folder, and Windows syncs only a file that is open for writing.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move(source: Path, target: Path) -> None:
    """Rename `source` over `target`, such that a power cut leaves one or the other."""
    os.replace(source, target)
    sync(target.parent)


def free_dropped_path(path: Path) -> Path:
    """Return the first of `<path>.dropped`, `<path>.dropped.1` and so on that is not taken."""
    dropped = path.with_name(f"{path.name}.dropped")
    number = 0
    while os.path.lexists(dropped):
        number += 1
        dropped = path.with_name(f"{path.name}.dropped.{number}")
    return dropped


def fresh_temporary(log: Path) -> Path:
    """Return the hidden path for a log's next version, and clear what a kill left there."""
    temporary = log.with_name(f".{_unlisted(log).name}.tmp")
    temporary.unlink(missing_ok=True)
    return temporary


def write_whole(path: Path, chunks: Iterable[bytes], log: Path) -> None:
    """Write a file at one stroke, with the owner and permissions of `log`. A link to it stays."""
    path = path.resolve()
    model = log.stat()
    temporary = fresh_temporary(path.with_name(log.name))
    try:
        temporary.touch(0o600, exist_ok=False)
        with open(temporary, "wb") as file:
            file.writelines(chunks)
        sync(temporary)
        # Each as far as this process, this platform and this file system allow.
        for owner in (-1, model.st_uid):
            with contextlib.suppress(OSError, AttributeError):
                os.chown(temporary, owner, model.st_gid)
        with contextlib.suppress(OSError):
            shutil.copymode(log, temporary)
        move(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _set_aside(log: Path, spans: list[range], header_end: int) -> Path:
    """Cut spans of bytes out of a log, once they are safe below its header in a new file."""
    size = log.stat().st_size
    starts = [0, *(span.stop for span in spans)]
    stops = [*(span.start for span in spans), size]
    dropped = free_dropped_path(_unlisted(log))
    write_whole(dropped, _read_spans(log, [range(header_end), *spans]), log)
    try:
        write_whole(log, _read_spans(log, map(range, starts, stops)), log)
    except BaseException:
        if log.stat().st_size == size:  # A retry will move those bytes again.
            dropped.unlink()
        raise
    return dropped


def _read_spans(path: Path, spans: Iterable[range]) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for span in spans:
            file.seek(span.start)
            for start in span[::_CHUNK]:
                yield file.read(min(_CHUNK, span.stop - start))


def _unlisted(path: Path) -> Path:
    """TensorBoard reads every file that has "tfevents" in its name, so side files must not."""
    return path.with_name(path.name.replace("tfevents.", ""))
