"""The lines of a UTF-8 file, as bytes, so that each can be found again and copied exactly."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from rlmetrics.sinks._segments import Segment

Lines = Iterator[tuple[int, bytes]]  # Each with its number, from 1, and with its line end.

LINE_ENDS = (b"\n", b"\r")


class FormatError(Exception):
    """Why a file cannot be continued, and what to do about it. The sink adds the file's name."""

    def __init__(self, cause: str, advice: str = "Mend or remove that line") -> None:
        super().__init__(cause, advice)
        self.cause = cause
        self.advice = advice


def read_lines(path: Path) -> Lines:
    """Yield the lines of a regular file. A missing file, a pipe or a device has none."""
    if not path.is_file():
        return
    # Latin-1 maps bytes one to one, and lets the io module find all three kinds of line end.
    with open(path, encoding="latin-1", newline="") as file:
        for number, text in enumerate(file, 1):
            line = text.encode("latin-1")
            if number == 1 and _has_wide_encoding(line):
                raise FormatError("its encoding is UTF-16 or UTF-32", "Save it as UTF-8")
            yield number, line


def _has_wide_encoding(first_line: bytes) -> bool:
    if first_line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    is_all_zeros = not first_line.strip(b"\0")  # That is what a power cut leaves.
    return b"\0" in first_line[:4] and not is_all_zeros


def decode(number: int, line: bytes) -> str:
    """Return the text of line `number`, without its line end."""
    encoding = "utf-8-sig" if number == 1 else "utf-8"
    try:
        return line.decode(encoding).rstrip("\r\n")
    except UnicodeDecodeError:
        cause = f"the encoding of line {number} is not UTF-8"
        raise FormatError(cause, "Save it as UTF-8") from None


def without_bom(line: bytes) -> bytes:
    """Return a line without the byte order mark that an editor may have put before it."""
    return line.removeprefix(codecs.BOM_UTF8)


def is_blank(line: bytes) -> bool:
    """Tell whether a line has only white space."""
    return not without_bom(line).strip()


def line_end_of(line: bytes) -> bytes:
    """Return the line end that a line has, or the default if it has none."""
    text_size = len(line.rstrip(b"\r\n"))
    return line[text_size:] or b"\n"


def missing_end(last_line: bytes, line_end: bytes) -> bytes:
    """Return what a file's last line lacks of `line_end`."""
    if not without_bom(last_line) or last_line.endswith(b"\n"):
        return b""
    if last_line.endswith(b"\r"):
        return b"\n" if line_end == b"\r\n" else b""
    return line_end


def could_start_with(content: bytes, start: bytes) -> bool:
    """Tell whether `content` is what a kill or a power cut could leave of a line with `start`."""
    return start.startswith(content.strip(b"\0")[: len(start)])


def torn_row(number: int, data: bytes) -> Segment:
    """Return the segment of a last row, from line `number` on, that a kill may have cut short."""
    where = f"at line {number}"
    line_count = len(data.splitlines())
    if line_count > 1:
        where += f" (a quote in it runs on for {line_count} lines)"
    warning = f"the last row, {where}, has no line end, as if a run was killed while writing it"
    return Segment(len(data), is_damaged=True, warning=warning)
