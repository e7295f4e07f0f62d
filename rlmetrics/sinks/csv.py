"""Rows as comma-separated values."""

import codecs
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._base import files
from rlmetrics.sinks._csv_syntax import format_cell, split_cells, unguard
from rlmetrics.sinks._line_log import LINE_ENDS, LineLog, Record

_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
# A spreadsheet may save 1000000 as 1000000.00 or 1E+06.
_WHOLE = re.compile(r"\s*([+-]?[0-9]+)(?:\.0*)?\s*|\s*([0-9](?:\.[0-9]*)?[eE]\+?[0-9]{1,2})\s*")
_ROW_START = re.compile(rb'"?[0-9]+"?,')


class CSV(LineLog):
    """Appends rows to a table with `step` first. Missing cells are empty; arrays are left out.

    A column that comes late is added by an atomic rewrite. Text that a spreadsheet would run as a
    formula gets a leading apostrophe.
    """

    _columns: list[str]  # As `_parse` found them in the file; empty if it has no header yet.

    def _write(self, row: dict[str, Any], step: int) -> None:
        values = {"step": step, **{k: v for k, v in row.items() if not isinstance(v, np.ndarray)}}
        known = set(self._columns)
        new = [name for name in values if name not in known]
        if new:
            self._check_not_padded(new, values)
        columns = self._columns + new
        line = self._line([values.pop(name, None) for name in columns])
        if not self._columns:
            files.append(self._path, self._line(columns) + line)
        elif not new:
            files.append(self._path, line)
        elif self._path.is_file():
            files.rewrite(self._path, itertools.chain(self._widened(new), [line]))
        else:
            raise self._refusal(f"it is not a regular file, so it cannot get the column {new[0]!r}")
        self._columns = columns

    def _line(self, cells: list[Any]) -> bytes:
        return self._encode(",".join(map(format_cell, cells)))

    def _check_not_padded(self, new: list[str], values: dict[str, Any]) -> None:
        padded = {c.strip(): c for c in self._columns if c != c.strip() and c not in values}
        for name in new:
            if name in padded:
                raise self._refusal(f"the column {padded[name]!r} has spaces around its name")

    def _widened(self, new: list[str]) -> Iterator[bytes]:
        """The file's records with the `new` columns, and otherwise byte for byte."""
        for record, cells in self._read(enumerate(self._lines(), 1)):
            if not cells:
                yield record.raw
                continue
            width = len(self._columns)
            body = record.raw.rstrip(b"\r\n") + b"," * (width + 1 - len(cells))
            yield body + self._line(new if record.step is None else [None] * len(new))

    def _parse(self, lines: Iterator[tuple[int, bytes]]) -> Iterator[Record]:
        self._columns = []
        return (record for record, _ in self._read(lines))

    def _read(self, lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[Record, list[str]]]:
        """Each record with its cells, which are none for a blank or torn one."""
        has_header = False
        for number, parts in _join_quoted(lines):
            raw = b"".join(parts)
            if not raw.removeprefix(codecs.BOM_UTF8).strip():
                yield Record(raw, torn=not raw.endswith((*LINE_ENDS, codecs.BOM_UTF8))), []
            elif raw.count(b'"') % 2 or not raw.endswith(LINE_ENDS):
                self._check_torn(number, parts)
                yield Record(raw, torn=True), []
            elif not has_header:
                self._columns = self._read_header(number, self._decode(number, raw))
                has_header = True
                yield Record(raw), self._columns
            else:
                cells = self._split(number, self._decode(number, raw))
                step = self._read_step(number, cells) if "".join(cells).strip() else None
                yield Record(raw, step), [] if step is None else cells

    def _check_torn(self, number: int, parts: list[bytes]) -> None:
        """Refuse an unfinished record that a kill cannot explain."""
        width = len(self._columns)
        later = [line for line in parts[1:] if line.endswith(LINE_ENDS)]
        if any(_ROW_START.match(line) and line.count(b",") == width - 1 for line in later):
            raise self._refusal(f"line {number} opens a quote that is never closed")
        if parts[-1].endswith(LINE_ENDS):  # Then the open quote must at least start a cell.
            self._split(number, b"".join(parts).decode("utf-8-sig", "replace") + '"')
        start = parts[0].removeprefix(codecs.BOM_UTF8).strip(b"\0")
        if not self._columns and not b"step,".startswith(start[:5]):
            self._read_header(number, self._decode(number, parts[0]))

    def _split(self, number: int, text: str) -> list[str]:
        cells = split_cells(text)
        if cells is None:
            raise self._refusal(f"line {number} has a quote out of place")
        return cells

    def _read_header(self, number: int, text: str) -> list[str]:
        if "step" not in (split_cells(text) or ()):
            for separator, word in _SEPARATORS.items():
                if "step" in text.replace('"', "").split(separator):
                    raise self._refusal(f"its cells are separated by {word}, not by commas")
        columns = [unguard(cell) for cell in self._split(number, text)]
        if "step" not in columns:
            for name in columns:
                if name.strip().lower() == "step":
                    raise self._refusal(f"its header has {name!r}, which must be spelled 'step'")
            raise self._refusal(
                f"line {number}, {text[:40]!r}, is not a header with a 'step' column. "
                "If it is a title row, remove it"
            )
        seen = set()
        for name in filter(None, columns):
            if name in seen:
                raise self._refusal(f"its header has the column {name!r} twice")
            seen.add(name)
        return columns

    def _read_step(self, number: int, cells: list[str]) -> int:
        if len(cells) > len(self._columns):
            raise self._refusal(
                f"line {number} has {len(cells)} cells, but the header has {len(self._columns)}"
            )
        index = self._columns.index("step")
        text = cells[index] if index < len(cells) else ""
        match = _WHOLE.fullmatch(text)
        if not match or not (match[1] or float(match[2]).is_integer()):
            raise self._refusal(f"the step on line {number} is {text[:40]!r}, not a whole number")
        return int(match[1] or float(match[2]))


def _join_quoted(lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, list[bytes]]]:
    """Group the lines of each record: a line end inside quotes belongs to a cell."""
    for number, line in lines:
        parts, quotes = [line], line.count(b'"')
        while quotes % 2 and (following := next(lines, None)):
            parts.append(following[1])
            quotes += following[1].count(b'"')
        yield number, parts
