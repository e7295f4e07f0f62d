"""Rows as JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from rlmetrics._base.checks import whole_number
from rlmetrics.sinks._files import LINE_ENDS, Label, TextSink, check_row_size
from rlmetrics.sinks._rows import Row, as_json


class JSONL(TextSink):
    """A sink that appends one strict JSON object for each row: flat, with `step` first.

    NaN becomes `null`, the infinities become `"Infinity"` and `"-Infinity"`, and arrays become
    nested lists.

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

    def _write(self, row: Row, step: int) -> None:
        check_row_size(row)
        self._append(self._encode(json.dumps(as_json({"step": step, **row}))))

    def _parse(self) -> Iterator[tuple[bytes, Label]]:
        has_rows = False
        for number, data, text in self._lines():
            if not text.strip():
                yield data, None
                continue
            try:
                row = json.loads(text)
            except (ValueError, RecursionError) as error:
                # A file of one line may as well be someone else's as one that a kill cut short.
                is_ours = has_rows or '{"step":'.startswith(text.strip("\0")[:8])
                if data.endswith(LINE_ENDS) or not is_ours:
                    cause = f"line {number} is not one JSON object ({error})"
                    raise self._refusal(cause, "Leave one object on each line") from None
                yield data, "torn"
            else:
                has_rows = True
                yield data, self._step_of(row, number, text)

    def _step_of(self, row: Any, number: int, text: str) -> int:
        try:
            return whole_number("step", row["step"])
        except (KeyError, TypeError, ValueError):
            raise self._refusal(
                f'line {number}, {text[:60].strip()!r}, is not an object with a "step" that is a '
                "whole number",
                'Mend or remove that line, rename a key that holds the steps to "step"',
            ) from None
