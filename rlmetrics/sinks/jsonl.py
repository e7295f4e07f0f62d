"""Rows as JSON Lines."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterator

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import whole_number
from rlmetrics.sinks._line_log import LineLog
from rlmetrics.sinks._lines import (
    LINE_ENDS,
    FormatError,
    Lines,
    could_start_with,
    decode,
    is_blank,
    line_end_of,
    torn_row,
    without_bom,
)
from rlmetrics.sinks._rows import Row, as_cell, is_array, plain_value
from rlmetrics.sinks._segments import Segment


class JSONL(LineLog):
    """A sink that appends one strict JSON object for each row: flat, with `step` first.

    NaN and infinity become `null`, and arrays become nested lists.

    Args:
        path: A local file. It and its folders are made at the first row. One that exists is
            continued.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "log.jsonl")
    ...     JSONL(path)({"train": {"loss": 0.5}, "tags": ["a", None]}, 100)
    ...     print(path.read_text(), end="")
    {"step": 100, "train/loss": 0.5, "tags": ["a", null]}
    """

    def _convert(self, value: object) -> object:
        return _as_json(value)

    def _write(self, row: Row, step: int) -> None:
        text = json.dumps({"step": step, **row}, allow_nan=False)
        self._append(self._encode_line(text))

    def _parse(self, lines: Lines) -> Iterator[Segment]:
        has_rows = False
        for number, line in lines:
            if number == 1:
                self._line_end = line_end_of(line)
            if is_blank(line):
                yield Segment(len(line))
                continue
            try:
                step = _step_of(number, line)
            except FormatError:
                if _may_be_torn(line, has_rows):
                    yield torn_row(number, line)
                    continue
                if not has_rows:
                    _check_any_line_has_step(number, line, lines)
                raise
            has_rows = True
            yield Segment(len(line), step)


def _as_json(value: object) -> object:
    """Return `value` in the types of strict JSON, or raise `TypeError`."""
    if type(value) is float:
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_as_json(plain_value("a list", item)) for item in value]
    if isinstance(value, np.ndarray):
        return _array_as_json(value)
    return as_cell(value)


def _array_as_json(array: Array) -> object:
    if array.dtype.kind == "f":
        numbers = array.astype(object)
        numbers[~np.isfinite(array)] = None
        return numbers.tolist()
    if array.dtype.kind in "OU":
        return _as_json(array.tolist())
    if is_array(array):
        return array.tolist()
    raise TypeError(f"JSON cannot hold an array of {array.dtype}.")


def _parse_line(number: int, line: bytes) -> object:
    text = decode(number, line)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"line {number} is not one JSON object ({error})"
        raise FormatError(cause, "Leave one object on each line") from None


def _step_of(number: int, line: bytes) -> int:
    values = _parse_line(number, line)
    step = values.get("step") if isinstance(values, dict) else None
    try:
        return whole_number("step", step)
    except (TypeError, ValueError):
        cause = f'line {number} is not an object with a whole "step"'
        if step is not None:
            cause += f", since that is {reprlib.repr(step)}"
        raise FormatError(cause) from None


def _may_be_torn(line: bytes, follows_rows: bool) -> bool:
    """Tell a row that a kill cut short from a bad line, or a one-line file of someone else's."""
    if line.endswith(LINE_ENDS):
        return False
    return follows_rows or could_start_with(without_bom(line).strip(), b'{"step":')


def _check_any_line_has_step(number: int, line: bytes, later_lines: Lines) -> None:
    """Refuse another tool's file as a whole, since mending its first line would not help."""
    keys = _keys_of(number, line)
    if not keys or "step" in keys:
        return
    for later_number, later_line in later_lines:
        if "step" in _keys_of(later_number, later_line):
            return
    raise FormatError(
        f'there is no "step" in any line, so line {number} is not a row. Its keys are '
        f"{reprlib.repr(keys)}",
        'Rename the key that holds the steps to "step"',
    )


def _keys_of(number: int, line: bytes) -> list[str]:
    """Return the keys of the object on a line, or none if something else is there."""
    try:
        values = _parse_line(number, line)
    except FormatError:
        return []
    return list(values) if isinstance(values, dict) else []
