"""The text of CSV cells.

The csv module would not do: it hides where a record starts and ends in the file and which cells
were quoted, guesses at stray quotes, and refuses long cells unless a process-wide limit is raised.
"""

import re
from typing import Any

SEPARATORS = ",;\t|"

# A number with a decimal mark, which is group 1.
FRACTION = re.compile(r"\s*[+-]?[0-9]*([.,])[0-9]+(?:[eE][+-]?[0-9]+)?\s*")
# 1,000 may be one or a thousand.
THOUSANDS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*")

_CELLS = {s: re.compile(rf'"[^"]*(?:""[^"]*)*"|[^"{s}]*') for s in SEPARATORS}
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_SIGN = "[=+\\-@\uff1d\uff0b\uff0d\uff20]"  # With the full-width forms.
# Apostrophes are part of each match, so that `unguard` can tell ours from the user's.
_FORMULA = re.compile(rf"'*(?:[\t\r]|\s*{_SIGN})")
# A spreadsheet that expects another separator ignores our quotes, and starts cells inside the
# text. A line of plain words after a dash, as in a list, can do no harm there.
_INNER_FORMULA = rf"""(?='*(?:[^\S\t\r\n]|")*{_SIGN})"""
_PLAIN_LINE = r"(?<=[\r\n])'* *[+-][\w .,]*(?:[\r\n]|\Z)"
_INNER = {s: rf"""(?<=[{",;".replace(s, "")}\t\r\n])(?!{_PLAIN_LINE})""" for s in SEPARATORS}


def guard(text: str, separator: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = re.sub(_INNER[separator] + _INNER_FORMULA, "'", text)
    return f"'{text}" if _FORMULA.match(text) else text


def unguard(text: str, separator: str) -> str:
    text = text[1:] if text[:1] == "'" and _FORMULA.match(text[1:]) else text
    return re.sub(f"{_INNER[separator]}'{_INNER_FORMULA}", "", text)


def format_name(name: str, separator: str) -> str:
    """Spaces around a name are in quotes, to tell them from those that someone typed for looks."""
    cell = format_cell(name, separator)
    return quote(cell) if name != name.strip() and not is_quoted(cell) else cell


def format_cell(value: Any, separator: str, decimal_mark: str = ".") -> str:
    if not isinstance(value, str):
        text = "" if value is None else repr(value).replace(".", decimal_mark)
        return quote(text) if separator in text else text
    text = guard(value, separator)
    # Elsewhere than under commas, bare text such as 1.5 would have a say in the decimal mark.
    like_a_number = separator != "," and FRACTION.fullmatch(text)
    return quote(text) if like_a_number or separator in text or _NEEDS_QUOTES.search(text) else text


def quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def is_quoted(cell: str) -> bool:
    return cell.startswith('"')


def unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if is_quoted(cell) else cell


def split_cells(record: str, separator: str) -> list[str] | None:
    """The cells of a record, with their quotes, or None if it has a quote out of place."""
    if '"' not in record:
        return record.split(separator)
    cells, position = [], 0
    while match := _CELLS[separator].match(record, position):
        cells.append(match[0])
        if match.end() == len(record):
            return cells
        if record[match.end()] != separator:
            break
        position = match.end() + 1
    return None
