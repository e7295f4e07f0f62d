"""Rows as tables in a terminal."""

from __future__ import annotations

import io
import math
import sys
import time
from typing import Any, NamedTuple, SupportsInt, TextIO

from rlmetrics._base.checks import describe, whole_number
from rlmetrics._engine import states
from rlmetrics.sinks._console_table import format_table
from rlmetrics.sinks._rows import Cell, as_table_cell, convert_row, warn_left_out
from rlmetrics.trees import Tree

_BAR_WIDTH = 20
_SLOWEST_SPEED = 1e-9  # In steps per second. Below it, no time left is shown.
_STANDARD_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")


class _FirstRow(NamedTuple):
    step: int
    time: float


class Console:
    """A sink that prints each row as an aligned table, grouped by prefix.

    Numbers get about four digits, and `memory/*_bytes` is shown in MB or GB. An array of one
    element is shown as that number, and any other by its shape, mean and range.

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
        self._first: _FirstRow | None = None
        # The step and the table of a row that was written, but whose flush failed.
        self._unflushed: tuple[int, list[str]] | None = None
        self._warned: set[str] = set()

    def __call__(self, row: Tree, step: SupportsInt) -> None:
        """Print one row, and flush the file.

        Args:
            row: Names and values, nested or flat. A value that is no number, array, text or None is
                left out, with one warning for each name.
            step: The step that the row belongs to.

        >>> Console(total_steps=400)({"memory": {"cpu_peak_bytes": 1_250_000_000}}, 100)
        step 100 of 400  [#####...............] 25%
          memory/
            cpu_peak_bytes  1.25 GB
        <BLANKLINE>
        """
        cells, left_out = convert_row(row, as_table_cell)
        step = whole_number("step", step)
        table = format_table(cells)
        text = "\n".join([self._heading(cells, step), *table]) + "\n\n"
        file = sys.stdout if self._file is None else self._file
        is_retry = self._unflushed == (step, table)
        if not is_retry:
            file.write(_encodable(text, file))
        self._unflushed = (step, table)
        file.flush()
        self._unflushed = None
        warn_left_out(self, left_out, self._warned)

    def _heading(self, row: dict[str, Cell], step: int) -> str:
        if self._total is None:
            return f"step {step:,}"
        speed = self._speed(row, step)
        done = min(max(step, 0), self._total)
        filled = _BAR_WIDTH * done // self._total
        bar = "#" * filled + "." * (_BAR_WIDTH - filled)
        percent = 100 * done // self._total
        heading = f"step {step:,} of {self._total:,}  [{bar}] {percent}%"
        if done < self._total and speed > _SLOWEST_SPEED:
            heading += f"  {_format_duration((self._total - done) / speed)} left"
        return heading

    def _speed(self, row: dict[str, Cell], step: int) -> float:
        """Return the row's own steps per second, or else the mean since the first row."""
        now = time.monotonic()
        if self._first is None:
            self._first = _FirstRow(step, now)
        speed = row.get("time/steps_per_second")
        if isinstance(speed, int | float):
            return speed
        if now > self._first.time:
            return (step - self._first.step) / (now - self._first.time)
        return math.nan

    def __getstate__(self) -> dict[str, Any]:
        """A standard stream travels by its name, and the first row's time as seconds ago."""
        state = vars(self) | {"_first": None, "_age": None}
        if self._first is not None:
            state["_age"] = (self._first.step, time.monotonic() - self._first.time)
        for name in _STANDARD_STREAMS:
            if self._file is not None and self._file is getattr(sys, name):
                state["_file"] = name
                break
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._warned = set()  # A pickle of the first release has neither this nor "_age".
        vars(self).update(state)
        self._unflushed = None
        self._first = None
        age = vars(self).pop("_age", None)
        if age is not None:
            step, seconds = age
            self._first = _FirstRow(step, time.monotonic() - seconds)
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


def _format_duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{whole_seconds:02d}"


def _encodable(text: str, file: TextIO) -> str:
    """Spell out the characters that the file's encoding lacks."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    lacks_plus_minus = "±".encode(encoding, "ignore") == b""
    if lacks_plus_minus:
        text = text.replace("±", "+/-")
    return text.encode(encoding, "backslashreplace").decode(encoding)
