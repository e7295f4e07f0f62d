"""Rows as tables in a terminal."""

from __future__ import annotations

import io
import math
import re
import sys
import time
import unicodedata
from typing import Any, SupportsInt, TextIO

import numpy as np

from rlmetrics._base.arrays import as_float
from rlmetrics._base.checks import describe, whole_number
from rlmetrics._engine import states
from rlmetrics.moments import Moments
from rlmetrics.sinks._rows import Cell, Row, json_text, squeezed, written_row
from rlmetrics.trees import Tree

_BAR_WIDTH = 20
_LONGEST_TEXT = 100
_SLOWEST_SPEED = 1e-9  # In steps per second. Below it, no time left is shown.
_STANDARD_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")
_BYTE_COUNT = re.compile(r"memory/.*_bytes(?:/(?:mean|std|min|max))?")


class Console:
    """A sink that prints each row as an aligned table, grouped by prefix.

    Numbers get about four digits, and `memory/*_bytes` is shown in MB or GB. An array of one
    element is shown as that number, and any other by its shape, mean and range. Long text and
    long names are cut.

    Args:
        file: An open text file. None means whatever `sys.stdout` is when a row comes.
        total_steps: The step at which the run will end. With it, each heading also has a progress
            bar and the time left.

    >>> Console()({"loss": 0.25, "episode": {"return": {"mean": 21.5, "std": 3.0}}}, 1000)
    step 1,000
      loss      0.25
      episode/
        return  21.5 ± 3
    <BLANKLINE>
    """

    def __init__(
        self, file: TextIO | None = None, *, total_steps: SupportsInt | None = None
    ) -> None:
        if file is not None and not (hasattr(file, "write") and hasattr(file, "flush")):
            raise TypeError(f"file must be an open text file or None, got {describe(file)}.")
        self._file = file
        self._total = None
        if total_steps is not None:
            self._total = whole_number("total_steps", total_steps, minimum=1)
        self._first: tuple[int, float] | None = None  # The first row's step and time.
        # The step and the table of a row that was written, but whose flush failed.
        self._unflushed: tuple[int, list[str]] | None = None

    def __call__(self, row: Tree, step: SupportsInt) -> None:
        """Print one row, and flush the file.

        Args:
            row: Names and values, nested or flat. An object that is no number, array, list or
                string is shown as its text.
            step: The step that the row belongs to.

        >>> Console(total_steps=400)({"memory": {"cpu_peak_bytes": 1_250_000_000}}, 100)
        step 100 of 400  [#####...............] 25%
          memory/
            cpu_peak_bytes  1.25 GB
        <BLANKLINE>
        """
        row = written_row(row)
        step = whole_number("step", step)
        table = _format_table(row)
        text = "\n".join([self._heading(row, step), *table]) + "\n\n"
        file = sys.stdout if self._file is None else self._file
        if self._unflushed != (step, table):
            file.write(_encodable(text, getattr(file, "encoding", None) or "utf-8"))
        self._unflushed = (step, table)
        file.flush()
        self._unflushed = None

    def _heading(self, row: Row, step: int) -> str:
        if self._total is None:
            return f"step {step:,}"
        speed = self._speed(row, step)
        done = min(max(step, 0), self._total)
        bar = "#" * (_BAR_WIDTH * done // self._total)
        percent = 100 * done // self._total
        heading = f"step {step:,} of {self._total:,}  [{bar:.<{_BAR_WIDTH}}] {percent}%"
        if done < self._total and speed > _SLOWEST_SPEED:
            minutes, seconds = divmod(round((self._total - done) / speed), 60)
            heading += f"  {minutes // 60}:{minutes % 60:02d}:{seconds:02d} left"
        return heading

    def _speed(self, row: Row, step: int) -> float:
        """Return the row's own steps per second, or else the mean since the first row."""
        now = time.monotonic()
        if self._first is None:
            self._first = step, now
        first_step, then = self._first
        speed = row.get("time/steps_per_second")
        if isinstance(speed, int | float):
            return speed
        return (step - first_step) / (now - then) if now > then else math.nan

    def __getstate__(self) -> dict[str, Any]:
        """A standard stream travels by its name. A copy takes its own speed, on its own clock."""
        state = vars(self).copy()
        for name in reversed(_STANDARD_STREAMS):
            if self._file is not None and self._file is getattr(sys, name):
                state["_file"] = name
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._unflushed = None
        self._first = None
        if isinstance(state["_file"], str):
            self._file = getattr(sys, state["_file"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Console:
        if isinstance(self._file, io.TextIOWrapper):  # An open file cannot be copied, only shared.
            memo[id(self._file)] = self._file
        return states.deep_copy(self, self.__getstate__(), memo)

    def __repr__(self) -> str:
        if self._file is None:
            return "Console()"
        return f"Console({self._file!r})"


def _encodable(text: str, encoding: str) -> str:
    """Spell out the characters that an encoding lacks."""
    if not "±".encode(encoding, "ignore"):
        text = text.replace("±", "+/-")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _format_table(row: Row) -> list[str]:
    """Return first the names without a prefix, and then each prefix with its names below it."""
    texts = {name: _format_cell(name, squeezed(cell)) for name, cell in row.items()}
    groups: dict[str, list[tuple[str, str]]] = {"": []}
    for name, text in _join_stats(texts).items():
        prefix, slash, rest = name.partition("/")
        if slash:
            groups.setdefault(f"{_shown(prefix)}/", []).append((f"  {_shown(rest)}", text))
        else:
            groups[""].append((_shown(name), text))
    width = max((_width(label) for lines in groups.values() for label, _ in lines), default=0)
    table = []
    for heading, lines in groups.items():
        if heading:
            table.append(f"  {heading}")
        for label, text in lines:
            padding = " " * (width - _width(label))
            table.append(f"  {label}{padding}  {text}".rstrip())
    return table


def _join_stats(texts: dict[str, str]) -> dict[str, str]:
    """Put a mean, and the deviation, extrema and count beside it, under the name they share."""
    joined = texts.copy()
    names = {}
    for name in texts:
        stem = name.removesuffix("/mean")
        if stem not in texts and f"{stem}/std" in joined:
            names[name] = stem
            joined[name] += " ± " + joined.pop(f"{stem}/std")
            stats = [stat for stat in ("min", "max", "count") if f"{stem}/{stat}" in joined]
            others = [f"{stat} {joined.pop(f'{stem}/{stat}')}" for stat in stats]
            if others:
                joined[name] += f"  ({', '.join(others)})"
    return {names.get(name, name): text for name, text in joined.items()}


def _format_cell(name: str, cell: Cell) -> str:
    if isinstance(cell, np.ndarray):
        if cell.size == 0:
            return f"array {cell.shape}"
        moments = Moments.of(cell)
        mean, low, high = map(_format_number, (moments.mean, moments.min, moments.max))
        return f"array {cell.shape}: mean {mean}, min {low}, max {high}"
    if isinstance(cell, list):
        return _shown(json_text(cell))
    if cell is None or isinstance(cell, bool | str):
        return _shown(str(cell)) or '""'
    if _BYTE_COUNT.fullmatch(name) and math.isfinite(count := as_float(cell)):
        if abs(count) >= 1e9:
            return f"{_format_number(count / 1e9)} GB"
        return f"{_format_number(count / 1e6)} MB"
    return _format_number(cell)


def _format_number(number: Any) -> str:
    if isinstance(number, int):
        return f"{number:,}"
    if 1e3 <= abs(number) < 1e12:
        return f"{number:,.0f}"
    return f"{number:.4g}"


def _shown(text: str) -> str:
    """Cut long text, and spell control characters as Python does, so none steers the terminal."""
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "..."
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
