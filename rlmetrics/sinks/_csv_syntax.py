"""The text of CSV cells.

The csv module would not do: it hides where a record starts and ends in the file, guesses at stray
quotes, and refuses long cells unless a process-wide limit is raised.
"""

import re
from typing import Any

_CELL = re.compile(r'"([^"]*(?:""[^"]*)*)"|([^",]*)')
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
# Leading apostrophes are part of the match, so that `unguard` can tell ours from the user's.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard(text: str) -> str:
    return text[1:] if text[:1] == "'" and _FORMULA.match(text[1:]) else text


def format_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else repr(value)
    text = guard(value)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def split_cells(record: str) -> list[str] | None:
    """The cells of a record, or None if it has a quote out of place."""
    if '"' not in record:
        return record.split(",")
    cells, position = [], 0
    while match := _CELL.match(record, position):
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        if match.end() == len(record):
            return cells
        if record[match.end()] != ",":
            break
        position = match.end() + 1
    return None
