"""Rows as JSON Lines."""

import codecs
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._base import files
from rlmetrics._base.checks import whole_number
from rlmetrics.sinks._line_log import LINE_ENDS, LineLog, Record


class JSONL(LineLog):
    """Appends one strict JSON object for each row: flat, with `step` first.

    NaN and infinity become `null`, and arrays become lists.
    """

    def _write(self, row: dict[str, Any], step: int) -> None:
        values = {"step": step, **{name: _strict(value) for name, value in row.items()}}
        files.append(self._path, self._encode(json.dumps(values, allow_nan=False)))

    def _parse(self, lines: Iterator[tuple[int, bytes]]) -> Iterator[Record]:
        has_rows = False
        for number, line in lines:
            content = line.removeprefix(codecs.BOM_UTF8).strip()
            if not content:
                yield Record(line)  # Spaces at the very end do no harm in front of a row.
            elif not line.endswith(LINE_ENDS) and (has_rows or _could_be_a_row(content)):
                yield Record(line, torn=True)
            else:
                has_rows = True
                yield Record(line, self._step_of(number, self._decode(number, line)))

    def _step_of(self, number: int, text: str) -> int:
        try:
            values = json.loads(text)
        except ValueError as error:
            raise self._refusal(f"line {number} is not one JSON object ({error})") from None
        try:
            return whole_number("step", values["step"])
        except (KeyError, TypeError, ValueError):
            raise self._refusal(f'line {number} is not an object with a whole "step"') from None


def _could_be_a_row(content: bytes) -> bool:
    """Tell the start of a first row from a one-line file that is someone else's."""
    start = b'{"step":'
    return start.startswith(content.strip(b"\0")[: len(start)])


def _strict(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            value = np.where(np.isfinite(value), value.astype(object), np.array(None))
        return value.tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value
