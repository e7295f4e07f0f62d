"""The text of CSV cells, and where a row of them ends.

The csv module would not do: it hides where a row starts and ends in the file and which cells were
quoted, guesses at stray quotes, and refuses long cells unless a process-wide limit is raised.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rlmetrics.sinks._lines import LINE_ENDS, Lines

SEPARATORS = ",;\t|"

_COMMENT = re.compile(rb"#(?![,;\t|])")  # A column may be called "#".


class _Grammar(NamedTuple):
    cell_and_separator: re.Pattern[str]
    line: re.Pattern[str]


def _grammar(separator: str) -> _Grammar:
    quoted = '"[^"]*(?:""[^"]*)*"'
    bare = f'[^"{separator}]*'
    cell = f"(?:{quoted}|{bare})"
    return _Grammar(
        cell_and_separator=re.compile(f"({cell})[{separator}]"),
        line=re.compile(f"{cell}(?:[{separator}]{cell})*"),
    )


_GRAMMARS = {separator: _grammar(separator) for separator in SEPARATORS}


def is_comment(line: bytes) -> bool:
    """Tell whether a line starts as a comment does."""
    return _COMMENT.match(line) is not None


def quote(text: str) -> str:
    """Return `text` as a cell in quotes."""
    return '"' + text.replace('"', '""') + '"'


def is_quoted(cell: str) -> bool:
    """Tell whether a cell is in quotes."""
    return cell.startswith('"')


def unquote(cell: str) -> str:
    """Return the text of a cell."""
    if is_quoted(cell):
        return cell[1:-1].replace('""', '"')
    return cell


def is_well_quoted(text: str, separators: str) -> bool:
    """Tell whether every quote in a line is in its place, under one of the `separators`."""
    return any(_GRAMMARS[separator].line.fullmatch(text) for separator in separators)


def split_cells(text: str, separator: str) -> list[str] | None:
    """Return the cells of a line, with their quotes, or None if it has a quote out of place."""
    if '"' not in text:
        return text.split(separator)
    if not is_well_quoted(text, separator):
        return None
    return _GRAMMARS[separator].cell_and_separator.findall(text + separator)


def count_cells(data: bytes, separator: bytes) -> int:
    """Count the cells of a well-quoted line, without making a string of each."""
    pieces = data.split(b'"')  # They lie outside and inside quotes, in turn.
    outside_quotes = b"".join(pieces[::2])
    return outside_quotes.count(separator) + 1


class LogicalLine(NamedTuple):
    """One line of a file, or several where a cell in quotes holds line ends."""

    number: int  # Of its first line.
    data: bytes
    is_whole: bool  # False if the file ends before it does.


def logical_lines(lines: Lines, separators: str) -> Iterator[LogicalLine]:
    """Join the lines that belong together. It takes no more of `lines` than it has yielded."""
    for number, line in lines:
        if _ends_inside_cell(line, separators):
            yield _join_to_closing_quote(number, line, lines)
        else:
            yield LogicalLine(number, line, line.endswith(LINE_ENDS))


def _ends_inside_cell(line: bytes, separators: str) -> bool:
    if not _has_unpaired_quote(line):
        return False
    # A title or a comment may have a quote that opens no cell, as in: a 5" disk.
    closed = line.decode("utf-8-sig", "replace") + '"'
    return is_well_quoted(closed, separators)


def _join_to_closing_quote(number: int, first_line: bytes, later_lines: Lines) -> LogicalLine:
    parts = [first_line]
    for _, line in later_lines:
        parts.append(line)
        if _has_unpaired_quote(line):
            return LogicalLine(number, b"".join(parts), line.endswith(LINE_ENDS))
    return LogicalLine(number, b"".join(parts), is_whole=False)


def _has_unpaired_quote(line: bytes) -> bool:
    return b'"' in line and line.count(b'"') % 2 == 1
