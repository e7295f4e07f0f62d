"""Apostrophes that keep a spreadsheet from running the text of a CSV cell as a formula."""

import re

from rlmetrics.sinks._csv_syntax import SEPARATORS

_SIGN = "[=+\\-@\uff1d\uff0b\uff0d\uff20]"  # With the full-width forms.

# Apostrophes are part of each match, so that `unguard` can tell ours from the user's.
_FORMULA = re.compile(rf"'*(?:[\t\r]|\s*{_SIGN})")

# A spreadsheet that expects another separator ignores our quotes, and starts cells inside the
# text. A line of plain words after a dash, as in a list, can do no harm there.
_BEFORE_INNER_FORMULA = rf"""(?='*(?:[^\S\t\r\n]|")*{_SIGN})"""
_PLAIN_LINE = r"(?<=[\r\n])'* *[+-][\w .,]*(?:[\r\n]|\Z)"


def _inner_formula(separator: str, apostrophe: str) -> re.Pattern[str]:
    """Match `apostrophe` where such a spreadsheet would start a cell that is a formula."""
    other_separators = ",;".replace(separator, "")
    cell_start = rf"(?<=[{other_separators}\t\r\n])(?!{_PLAIN_LINE})"
    return re.compile(cell_start + apostrophe + _BEFORE_INNER_FORMULA)


_UNGUARDED = {separator: _inner_formula(separator, "") for separator in SEPARATORS}
_GUARDED = {separator: _inner_formula(separator, "'") for separator in SEPARATORS}


def guard(text: str, separator: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = _UNGUARDED[separator].sub("'", text)
    if _FORMULA.match(text):
        return f"'{text}"
    return text


def unguard(text: str, separator: str) -> str:
    """Undo `guard`."""
    if text.startswith("'") and _FORMULA.match(text[1:]):
        text = text[1:]
    return _GUARDED[separator].sub("", text)
