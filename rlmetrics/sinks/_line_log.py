"""What CSV and JSONL share: one file of UTF-8 lines, whose end a kill may have torn."""

from __future__ import annotations

import abc
import math
import os
from collections.abc import Iterator
from pathlib import Path

from rlmetrics.sinks import _files as files
from rlmetrics.sinks._file_sink import Contents, FileSink, UnsafeLogError
from rlmetrics.sinks._lines import FormatError, Lines, missing_end, read_lines
from rlmetrics.sinks._rows import to_utf8
from rlmetrics.sinks._segments import Cut, Segment


class LineLog(FileSink):
    """A log in one text file, which is continued with the line ends that it has."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(files.as_path("path", path))
        self._line_end = b"\n"
        self._last_line = b""  # As it was read. Empty once this sink has written after it.

    @abc.abstractmethod
    def _parse(self, lines: Lines) -> Iterator[Segment]:
        """Cut lines into segments, and learn how to continue them. Raise `FormatError` if stuck."""

    def _files(self) -> list[Path]:
        return [self._path]

    def _segments(self, file: Path) -> Iterator[Segment]:
        self._line_end = b"\n"
        self._last_line = b""
        try:
            yield from self._parse(self._lines(file))
        except FormatError as error:
            raise self._refusal(error.cause, error.advice) from None

    def _lines(self, file: Path) -> Lines:
        for number, line in read_lines(file):
            self._last_line = line
            yield number, line

    def _refusal(self, cause: str, advice: str) -> UnsafeLogError:
        return UnsafeLogError(
            f"Cannot continue {self._path}: {cause}. The file is unchanged. "
            f"{advice}, or log to another path."
        )

    def _prepare(self) -> Contents:
        contents = self._contents()
        if contents.is_damaged:
            self._rewind(last_step=math.inf, saved=None)  # This moves out the damage, and no row.
            contents = self._contents()
        if contents.status is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        return contents

    def _encode_line(self, text: str) -> bytes:
        return to_utf8(text) + self._line_end

    def _append(self, data: bytes) -> None:
        files.append(self._path, missing_end(self._last_line, self._line_end) + data)
        self._last_line = b""

    def _set_aside(self, cut: Cut) -> None:
        """End what is moved with a line end, so that the next rewind's rows start a new line."""
        for file, spans in cut.spans.items():
            if cut.damage:  # The only damage is a torn last row, which lacks its end.
                end = self._line_end
            elif spans[-1].stop == file.stat().st_size:  # A whole last row may lack it too.
                end = missing_end(self._last_line, self._line_end)
            else:
                end = b""
            files.set_aside(file, spans, end)
