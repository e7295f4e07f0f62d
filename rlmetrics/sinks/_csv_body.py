"""The lines below a CSV's header: reading them as rows, and copying them with more columns."""

import re
from collections.abc import Iterator

from rlmetrics.sinks._csv_header import Header
from rlmetrics.sinks._csv_numbers import parse_step
from rlmetrics.sinks._csv_syntax import (
    SEPARATORS,
    LogicalLine,
    count_cells,
    is_comment,
    is_quoted,
    logical_lines,
    split_cells,
    unquote,
)
from rlmetrics.sinks._lines import FormatError, Lines, decode, is_blank, missing_end, torn_row
from rlmetrics.sinks._rows import to_utf8
from rlmetrics.sinks._segments import Segment

_DIGIT = re.compile(rb"[0-9]")


def parse_body(lines: Lines, header: Header) -> Iterator[Segment]:
    """Check each line below `header`, which learns the decimal marks from them."""
    for line in logical_lines(lines, header.separator):
        if is_blank(line.data):
            yield Segment(len(line.data))
        elif line.is_whole:
            yield Segment(len(line.data), _read_row(line, header))
        else:
            yield torn_row(line.number, line.data)


def _read_row(line: LogicalLine, header: Header) -> int | None:
    """Return the step of a row, or None for a comment or a row of empty cells."""
    text = decode(line.number, line.data)
    if _is_comment_below(header, line):
        return None
    cells = split_cells(text, header.separator)
    if cells is None:
        raise FormatError(f"line {line.number} has a quote out of place")
    if not any(unquote(cell).strip() for cell in cells):
        return None
    step = _step_of(line.number, cells, header)
    all_quoted = is_quoted(cells[header.step_column])
    header.decimal_marks.learn(line.number, cells, all_quoted=all_quoted)
    return step


def _is_comment_below(header: Header, line: LogicalLine) -> bool:
    """Unless the step comes first, a "#" may just as well start a row's first cell."""
    return header.step_column == 0 and is_comment(line.data)


def _step_of(number: int, cells: list[str], header: Header) -> int:
    if len(cells) > len(header.cells):
        raise FormatError(
            f"line {number} has {len(cells)} cells, but the header has {len(header.cells)}"
        )
    text = ""
    if header.step_column < len(cells):
        text = unquote(cells[header.step_column]).strip()
    step = parse_step(text, header.separator)
    if step is None:
        raise FormatError(
            f"the step on line {number} is {text[:40]!r}, not a whole number",
            "Write it in plain digits, or remove a line that is not a row",
        )
    return step


def copy_with_header(lines: Lines, old: Header, new: Header, line_end: bytes) -> Iterator[bytes]:
    """Copy a whole file, with the `new` header for the `old` one and empty cells to fill each row.

    The file has been checked already, so no cell is read. All else is copied byte for byte.
    """
    yield from _copy_top(lines, old, new, line_end)
    separator = old.separator.encode()
    data = b""
    for line in logical_lines(lines, old.separator):
        data = line.data
        # Every row has a digit in its step. Of the other lines, only a comment can have one.
        if _DIGIT.search(data) and not _is_comment_below(old, line):
            missing_cells = len(new.cells) - count_cells(data, separator)
            data = data.rstrip(b"\r\n") + separator * missing_cells + line_end
        yield data
    yield missing_end(data, line_end)


def _copy_top(lines: Lines, old: Header, new: Header, line_end: bytes) -> Iterator[bytes]:
    """Copy the titles and the header, and leave the rest of `lines`."""
    old_text = old.text()
    added = new.text().removeprefix(old_text)
    for line in logical_lines(lines, SEPARATORS):
        if decode(line.number, line.data) == old_text:
            yield line.data.rstrip(b"\r\n") + to_utf8(added) + line_end
            return
        yield line.data
