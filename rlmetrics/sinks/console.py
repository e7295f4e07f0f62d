"""Rows as tables in a terminal."""

import io
import math
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import Any, SupportsInt, TextIO

import numpy as np

from rlmetrics._base.checks import describe, whole_number
from rlmetrics._stateful import envelope
from rlmetrics.moments import Moments
from rlmetrics.sinks._rows import as_cell, read_row, warn_left_out
from rlmetrics.trees import Tree

_BAR = 20
_LONGEST_TEXT = 100
_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")


class Console:
    """Prints each row as an aligned table grouped by prefix, to `file` or else standard output.

    With `total_steps`, the heading also has a progress bar and the time left.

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
        self._first: tuple[int, float] | None = None  # The step and time of the first row.
        self._unflushed: tuple[int, list[str]] | None = None
        self._warned: set[str] = set()

    def __call__(self, row: Tree, step: SupportsInt) -> None:
        """Print one row, which may be nested."""
        flat, left_out = read_row(row, as_cell)
        step = whole_number("step", step)
        lines = list(_grouped(_cells(flat)))
        width = max((_width(label) for label, text in lines if text), default=0)
        table = [
            f"  {label}{' ' * (width - _width(label))}  {text}".rstrip() for label, text in lines
        ]
        text = "\n".join([f"step {step:,}{self._progress(flat, step)}", *table]) + "\n\n"
        file = sys.stdout if self._file is None else self._file
        encoding = getattr(file, "encoding", None) or "utf-8"
        if not "±".encode(encoding, "ignore"):
            text = text.replace("±", "+/-")
        if self._unflushed != (step, table):  # Else this is a retry, and the file has the text.
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        self._unflushed = step, table
        file.flush()
        self._unflushed = None
        warn_left_out(self, left_out, self._warned)

    def __getstate__(self) -> dict[str, Any]:
        """A standard stream travels by its name, and the first row's time as an age."""
        names = (name for name in _STREAMS if self._file and self._file is getattr(sys, name))
        age = self._first and (self._first[0], time.monotonic() - self._first[1])
        return {**vars(self), "_file": next(names, self._file), "_age": age}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_warned": set(), **state, "_unflushed": None})
        age = vars(self).pop("_age", None)
        self._first = age and (age[0], time.monotonic() - age[1])
        if isinstance(state["_file"], str):
            self._file = getattr(sys, state["_file"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Console":
        if isinstance(self._file, io.TextIOWrapper):  # An open file cannot be copied, only shared.
            memo[id(self._file)] = self._file
        return envelope.deep_copy(self, self.__getstate__(), memo)

    def __repr__(self) -> str:
        return "Console()" if self._file is None else f"Console({self._file!r})"

    def _progress(self, row: dict[str, Any], step: int) -> str:
        if self._total is None:
            return ""
        now = time.monotonic()
        first_step, first_time = self._first = self._first or (step, now)
        speed = row.get("time/steps_per_second")
        if not isinstance(speed, int | float):
            speed = (step - first_step) / (now - first_time) if now > first_time else math.nan
        done = min(max(step, 0), self._total)
        bar = ("#" * (_BAR * done // self._total)).ljust(_BAR, ".")
        text = f" of {self._total:,}  [{bar}] {100 * done // self._total}%"
        if done == self._total or not speed > 1e-9:
            return text
        minutes, seconds = divmod(round((self._total - done) / speed), 60)
        return f"{text}  {minutes // 60}:{minutes % 60:02d}:{seconds:02d} left"


def _cells(row: dict[str, Any]) -> dict[str, str]:
    """Format each value, with a mean and the deviation, extrema and count beside it as one."""
    stems = {
        name.removesuffix("/mean")
        for name in row
        if name.endswith("/mean") and f"{name[:-5]}/std" in row and name[:-5] not in row
    }
    cells = {}
    for name, value in row.items():
        stem, _, last = name.rpartition("/")
        if stem not in stems or last not in ("mean", "std", "min", "max", "count"):
            cells[name] = _format(value)
        elif last == "mean":
            present = (part for part in ("min", "max", "count") if f"{stem}/{part}" in row)
            rest = ", ".join(f"{part} {_format(row[f'{stem}/{part}'])}" for part in present)
            spread = f"{_format(value)} ± {_format(row[f'{stem}/std'])}"
            cells[stem] = f"{spread}  ({rest})" if rest else spread
    return cells


def _grouped(cells: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Labels and values: first the names without a prefix, then each prefix with its names."""
    groups: dict[str, list[tuple[str, str]]] = {"": []}
    for name, text in cells.items():
        prefix, slash, rest = _escape(name).partition("/")
        heading, label = (prefix + slash, f"  {rest}") if slash else ("", prefix)
        groups.setdefault(heading, []).append((label, text))
    for heading, lines in groups.items():
        yield from [(heading, ""), *lines] if heading else lines


def _format(value: Any) -> str:
    if isinstance(value, np.ndarray):
        moments = Moments.of(value)
        parts = (f"{part} {_format(getattr(moments, part))}" for part in ("mean", "min", "max"))
        return f"array {value.shape}" + (f": {', '.join(parts)}" if value.size else "")
    if isinstance(value, str):
        cut = "..." if len(value) > _LONGEST_TEXT else ""
        return _escape(value[:_LONGEST_TEXT]) + cut or '""'
    if type(value) is float:
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def _escape(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _width(text: str) -> int:
    """How many columns a terminal gives to `text`."""
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.combining(letter) > 0 for letter in text)
