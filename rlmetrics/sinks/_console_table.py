"""A row as the lines of an aligned table, for people to read."""

import math
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, as_float
from rlmetrics.moments import Moments
from rlmetrics.sinks._rows import Cell

_LONGEST_TEXT = 100
_STATS = ("mean", "std", "min", "max", "count")
_BYTE_COUNT = re.compile(r"memory/.*_bytes(?:/(?:mean|std|min|max))?")


class _Line(NamedTuple):
    label: str
    text: str = ""  # A heading has none.


def format_table(row: dict[str, Cell]) -> list[str]:
    """Return a line for each name, grouped by prefix, with the values in one column."""
    texts = {name: _format_entry(name, value) for name, value in row.items()}
    lines = _group_by_prefix(_join_stats(texts))
    width = max((_width(line.label) for line in lines if line.text), default=0)
    table = []
    for label, text in lines:
        padding = " " * (width - _width(label))
        table.append(f"  {label}{padding}  {text}".rstrip())
    return table


def _join_stats(texts: dict[str, str]) -> dict[str, str]:
    """Put a mean, and the deviation, extrema and count beside it, under the name they share."""
    joined = {}
    for name, text in texts.items():
        stem, slash, last = name.rpartition("/")
        is_stat = bool(slash) and last in _STATS and _has_stats(stem, texts)
        if not is_stat:
            joined[name] = text
        elif last == "mean":  # The other stats go on its line.
            joined[stem] = _format_stats(stem, texts)
    return joined


def _has_stats(stem: str, texts: dict[str, str]) -> bool:
    return f"{stem}/mean" in texts and f"{stem}/std" in texts and stem not in texts


def _format_stats(stem: str, texts: dict[str, str]) -> str:
    stats = {stat: texts[f"{stem}/{stat}"] for stat in _STATS if f"{stem}/{stat}" in texts}
    spread = f"{stats.pop('mean')} ± {stats.pop('std')}"
    if not stats:
        return spread
    others = ", ".join(f"{stat} {text}" for stat, text in stats.items())
    return f"{spread}  ({others})"


def _group_by_prefix(texts: dict[str, str]) -> list[_Line]:
    """Return first the names without a prefix, and then each prefix with its names below it."""
    lines = []
    groups: dict[str, list[_Line]] = {}
    for name, text in texts.items():
        prefix, slash, rest = _escape(name).partition("/")
        if slash:
            groups.setdefault(prefix, []).append(_Line(f"  {rest}", text))
        else:
            lines.append(_Line(prefix, text))
    for prefix, members in groups.items():
        lines.append(_Line(f"{prefix}/"))
        lines.extend(members)
    return lines


def _format_entry(name: str, value: Cell) -> str:
    if isinstance(value, np.ndarray):
        return _format_array(value)
    if isinstance(value, str):
        return _format_text(value)
    if value is None or isinstance(value, bool):
        return str(value)
    if _BYTE_COUNT.fullmatch(name):
        return _format_bytes(as_float(value))
    return _format_number(value)


def _format_number(number: float) -> str:
    if isinstance(number, int):
        return f"{number:,}"
    if 1e3 <= abs(number) < 1e12:
        return f"{number:,.0f}"
    return f"{number:.4g}"


def _format_bytes(count: float) -> str:
    if not math.isfinite(count):
        return str(count)
    if abs(count) >= 1e9:
        return f"{_format_number(count / 1e9)} GB"
    return f"{_format_number(count / 1e6)} MB"


def _format_array(array: Array) -> str:
    if array.size == 0:
        return f"array {array.shape}"
    moments = Moments.of(array)
    stats = (f"{stat} {_format_number(getattr(moments, stat))}" for stat in ("mean", "min", "max"))
    return f"array {array.shape}: {', '.join(stats)}"


def _format_text(text: str) -> str:
    if not text:
        return '""'
    if len(text) > _LONGEST_TEXT:
        return _escape(text[:_LONGEST_TEXT]) + "..."
    return _escape(text)


def _escape(text: str) -> str:
    """Spell control characters as Python does, so that no text can steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _width(text: str) -> int:
    """Return how many columns a terminal gives to `text`."""
    width = len(text)
    for char in text:
        if unicodedata.east_asian_width(char) in ("W", "F"):
            width += 1
        if unicodedata.combining(char):
            width -= 1
    return width
