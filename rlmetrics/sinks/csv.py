"""Rows as comma-separated values."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics.sinks import _files as files
from rlmetrics.sinks._csv_body import copy_with_header, parse_body
from rlmetrics.sinks._csv_header import Header, new_header, parse_header
from rlmetrics.sinks._csv_syntax import (
    SEPARATORS,
    LogicalLine,
    is_comment,
    is_well_quoted,
    logical_lines,
)
from rlmetrics.sinks._line_log import LineLog
from rlmetrics.sinks._lines import (
    FormatError,
    Lines,
    could_start_with,
    decode,
    is_blank,
    line_end_of,
    read_lines,
    torn_row,
    without_bom,
)
from rlmetrics.sinks._rows import Cell, Row, as_table_cell
from rlmetrics.sinks._segments import Segment

_MAX_TITLE_LINES = 100
_ROW_OF_NUMBERS = re.compile(r"[0-9.eE+-]+(?:[,;\t|] *[0-9.eE+-]+)+")


class CSV(LineLog):
    """A sink that appends rows to a table, with `step` as its first column.

    Missing cells are empty. An array of one element is written as that number, and any other array
    is left out. A new name gets a column, by an atomic rewrite that costs about a copy of the file.
    Text that a spreadsheet would run as a formula gets an apostrophe in front.

    Args:
        path: A local file. It and its folders are made at the first row. One that exists is
            continued, with the separator, decimal mark and line ends that it has.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "log.csv")
    ...     sink = CSV(path)
    ...     sink({"loss": 0.5}, 100)
    ...     sink({"loss": 0.25, "eval": {"return": 9}}, 200)
    ...     print(path.read_text(), end="")
    step,loss,eval/return
    100,0.5,
    200,0.25,9
    """

    _file_header: Header | None  # Set whenever the file is read. None if it has none yet.

    def _convert(self, value: object) -> Cell:
        return as_table_cell(value)

    def _write(self, row: Row, step: int) -> None:
        values = {name: value for name, value in row.items() if not isinstance(value, np.ndarray)}
        header = self._file_header or new_header()
        by_column, new_names = header.place(values, step)
        if new_names:
            header = header.extended(new_names)
        line = self._encode_line(header.format_row(by_column))
        if self._file_header is None:
            self._append(self._encode_line(header.text()) + line)
        elif new_names:
            self._rewrite(self._file_header, header, line)
        else:
            self._append(line)
        self._file_header = header

    def _rewrite(self, old: Header, new: Header, line: bytes) -> None:
        """Give the file more columns, and one more line."""
        if not self._path.is_file():
            column = new.cells[len(old.cells)]
            cause = f"it is not a regular file, so it cannot get the column {column!r}"
            raise self._refusal(cause, "Give every key in the first row")
        copied = copy_with_header(read_lines(self._path), old, new, self._line_end)
        files.rewrite(self._path, itertools.chain(copied, [line]))
        self._last_line = b""

    def _parse(self, lines: Lines) -> Iterator[Segment]:
        self._file_header = None
        yield from self._parse_top(lines)
        if self._file_header is not None:
            yield from parse_body(lines, self._file_header)

    def _parse_top(self, lines: Lines) -> Iterator[Segment]:
        """Read the header and what is above it, and leave the rest of `lines`."""
        titles = []
        for line in logical_lines(lines, SEPARATORS):
            if _is_torn_header(line):
                yield torn_row(line.number, line.data)
                continue
            self._line_end = line_end_of(line.data)
            yield Segment(len(line.data))
            text = decode(line.number, line.data)
            if is_blank(line.data) or is_comment(without_bom(line.data)):
                continue
            self._file_header = parse_header(text)
            if self._file_header is not None:
                return
            titles.append(line)
            if _ROW_OF_NUMBERS.fullmatch(text) or len(titles) > _MAX_TITLE_LINES:
                break  # The header would have come by now.
        if titles:
            raise _no_header_error(titles[0])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_file_header": None}


def _is_torn_header(line: LogicalLine) -> bool:
    if line.is_whole or is_blank(line.data):
        return False
    return could_start_with(without_bom(line.data), b"step,")


def _no_header_error(first_line: LogicalLine) -> FormatError:
    number = first_line.number
    text = decode(number, first_line.data)
    if not is_well_quoted(text, SEPARATORS):
        return FormatError(f"line {number} has a quote out of place")
    return FormatError(
        f"no column is called 'step', in line {number}, {text[:60]!r}, or in a header below it",
        "Rename the column that holds the steps to 'step'",
    )
