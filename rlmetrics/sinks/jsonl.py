"""Rows as JSON Lines."""

import codecs
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._base.checks import whole_number
from rlmetrics.sinks._file_sink import Record, UnsafeLogError
from rlmetrics.sinks._line_log import LINE_ENDS, LineLog, Lines, torn
from rlmetrics.sinks._rows import Row, as_cell, plain_value


class JSONL(LineLog):
    """Appends one strict JSON object for each row: flat, with `step` first.

    NaN and infinity become `null`, and arrays become lists.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "log.jsonl")
    ...     JSONL(path)({"train": {"loss": 0.5}, "tags": ["a", None]}, 100)
    ...     print(path.read_text(), end="")
    {"step": 100, "train/loss": 0.5, "tags": ["a", null]}
    """

    def _convert(self, value: Any) -> Any:
        if type(value) is float:
            return value if math.isfinite(value) else None
        if isinstance(value, list | tuple):
            return [self._convert(plain_value("a list", item)) for item in value]
        if isinstance(value, np.ndarray):
            if value.dtype.kind == "f":
                return np.where(np.isfinite(value), value.astype(object), np.array(None)).tolist()
            if value.dtype.kind in "OU":
                return self._convert(value.tolist())
            return as_cell(value).tolist()
        return as_cell(value)

    def _write(self, row: Row, step: int) -> None:
        self._append(self._encode(json.dumps({"step": step, **row}, allow_nan=False)))

    def _parse(self, lines: Lines) -> Iterator[Record]:
        has_rows = False
        for number, line in lines:
            if number == 1:
                self._adopt_line_end(line)
            content = line.removeprefix(codecs.BOM_UTF8).strip()
            try:
                record = Record(len(line), self._step_of(number, line) if content else None)
            except UnsafeLogError:
                if line.endswith(LINE_ENDS) or not (has_rows or _could_be_a_row(content)):
                    raise
                record = torn(number, line)
            has_rows |= record.step is not None
            yield record

    def _step_of(self, number: int, line: bytes) -> int:
        text = self._decode(number, line)
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = f"line {number} is not one JSON object ({error})"
            raise self._refusal(cause, "Leave one object on each line") from None
        try:
            return whole_number("step", values["step"])
        except (KeyError, TypeError, ValueError):
            raise self._refusal(f'line {number} is not an object with a whole "step"') from None


def _could_be_a_row(content: bytes) -> bool:
    """Tell the start of a first row from a one-line file that is someone else's."""
    start = b'{"step":'
    return start.startswith(content.strip(b"\0")[: len(start)])
