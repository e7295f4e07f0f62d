"""Rows as comma-separated values, in a file that a spreadsheet may have saved again."""

from __future__ import annotations

import decimal
import importlib.util
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlmetrics.sinks._files import (
    LINE_ENDS,
    LONGEST_LINE,
    Label,
    TextSink,
    append,
    check_line_size,
    check_row_size,
    fresh_temporary,
    line_end_of,
    write_whole,
)
from rlmetrics.sinks._rows import Row, as_json, as_table_cell, to_utf8

# The csv module's limit on a cell belongs to the whole process, and a vector needs a higher one.
# So this is an instance of its parser that no one else uses.
_SPEC: Any = importlib.util.find_spec("_csv")
_csv: Any = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(_csv)
_csv.field_size_limit(LONGEST_LINE)

_SEPARATORS = ",;\t|"
_MOST_TITLES = 100
# It stands for half a character, and for NUL, which a power cut leaves and Python 3.10 refuses.
_DAMAGE = "\ufffd"

_COMMENT = re.compile(rb"(?:\xef\xbb\xbf)?#(?![,;\t|])[^\r\n]*\s*")  # A column may be called "#".
_ROW_OF_NUMBERS = re.compile(rb"[0-9.eE+-]+(?:[,;\t|] *[0-9.eE+-]+){1,1000}\s*")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_FRACTION = re.compile(r"\s*[+-]?[0-9]*(?P<mark>[.,])[0-9]+(?:[eE][+-]?[0-9]+)?\s*")
_THOUSANDS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*")  # One, or a thousand?
# A spreadsheet may save 1000000 as 1000000.00 or 1E+06.
_STEP = re.compile(r"[+-]?[0-9]{1,4000}(?:\.0*)?|[0-9](?:\.[0-9]{0,99})?[eE]\+?[0-9]{1,2}")

_SIGN = "[=+\\-@\uff1d\uff0b\uff0d\uff20]"  # What starts a formula, with the full-width forms.
# Apostrophes are part of each match, so that two texts never become one.
_FORMULA = re.compile(rf"'*(?:[\t\r]|\s*{_SIGN})")
# A spreadsheet that expects another separator ignores our quotes, and starts cells inside the
# text. A line of plain words after a dash, as in a list, can do no harm there.
_PLAIN_LINE = r"(?<=[\r\n])'* *[+-][\w .,]*(?:[\r\n]|\Z)"
_BEFORE_FORMULA = rf"""(?!{_PLAIN_LINE})(?='*(?:[^\S\t\r\n]|")*{_SIGN})"""


class _Line(NamedTuple):
    """A line of the file, or several where a cell in quotes holds line ends."""

    number: int
    data: bytes
    cells: list[str]  # There are none if a quote is out of place or left open.
    is_torn: bool

    def is_note(self, *, or_comment: bool = True) -> bool:
        """Tell a blank line, a row of empty cells or a comment from a title, a header or a row."""
        if or_comment and not self.is_torn and _COMMENT.fullmatch(self.data):
            return True
        return bool(self.cells) and not any(map(str.strip, self.cells))

    def step_column(self) -> int | None:
        """Return the column of the step, if this line can be a header."""
        if self.is_torn or self.is_note() or not self.cells:
            return None
        if "step" in self.cells:
            return self.cells.index("step")
        names = [cell.strip() for cell in self.cells]
        # Only there, or TensorBoard's export, "Wall time,Step,Value", would pass for ours.
        names[0] = names[0].lower()
        return names.index("step") if "step" in names else None

    def has_in_quotes(self, cell: str) -> bool:
        return to_utf8(_quote(cell)) in self.data


class _Table:
    """The form of a file: its separator, its columns and their decimal marks."""

    def __init__(self, separator: str, header: _Line, step_column: int) -> None:
        self.separator = separator
        self.step_column = step_column
        self.names = header.cells.copy()  # As the file spells them.
        self.names[step_column] = "step"  # A metric called "Step" needs a column of its own.
        self.marks: dict[int, str] = {}
        # A name that someone typed with spaces for looks, or without our apostrophe, serves for
        # the one that we would have written.
        self.stand_ins = {}
        for name in self.names:
            ours = _guard(name.strip(), separator)
            if ours != name and not name.startswith("'") and not header.has_in_quotes(name):
                self.stand_ins[ours] = name
        self._last_columns: dict[tuple[str, ...], list[int]] = {}  # Under the last row's keys.

    def is_row(self, line: _Line) -> bool:
        # Unless the step comes first, a "#" may just as well start a row's first cell.
        return not line.is_note(or_comment=self.step_column == 0)

    def learn_marks(self, line: _Line) -> None:
        """Note the decimal mark of each column that has its first fraction on this line."""
        if self.separator == "," and b'"' not in line.data:  # A decimal comma would need quotes.
            return
        for column, cell in enumerate(line.cells):
            match = column not in self.marks and _FRACTION.fullmatch(cell)
            if not match or _THOUSANDS.fullmatch(cell):
                continue
            # Between other separators, quotes mean text, unless even the step has them.
            is_text = self.separator != "," and line.has_in_quotes(cell)
            if not is_text or line.has_in_quotes(line.cells[self.step_column]):
                self.marks[column] = match["mark"]

    def place(self, keys: tuple[str, ...]) -> tuple[list[int], list[str]]:
        """Return the column of each key, and the names that the header must gain first."""
        if keys in self._last_columns:
            return self._last_columns[keys], []
        spellings: dict[str, None] = {}
        for key in keys:
            name = _guard(to_utf8(key).decode().replace("\0", _DAMAGE), self.separator)
            while name in spellings:  # Only keys that UTF-8 cannot hold can meet.
                name += "\\"
            spellings[name] = None
        known = {name: column for column, name in enumerate(self.names)}
        columns = []
        new_names: list[str] = []
        for name in spellings:
            stand_in = self.stand_ins.get(name, name)
            if name in known:
                columns.append(known[name])
            elif stand_in not in spellings:
                columns.append(known[stand_in])
            else:
                columns.append(len(self.names) + len(new_names))
                new_names.append(name)
        if not new_names:
            self._last_columns = {keys: columns}
        return columns, new_names

    def format_name(self, name: str) -> str:
        # Spaces around a name go in quotes, to tell them from those that someone typed for looks.
        return _quote(name) if name != name.strip() else self._format_text(name)

    def format_value(self, value: object, column: int) -> str:
        cell = value if type(value) is float else as_table_cell(value)
        if cell is None:
            return ""
        if isinstance(cell, str):
            return self._format_text(_guard(cell, self.separator))
        if isinstance(cell, np.ndarray):
            return self._format_text(json.dumps(as_json(cell)))
        text = repr(cell).replace(".", self.marks.get(column) or self._usual_mark())
        return _quote(text) if self.separator in text else text

    def _usual_mark(self) -> str:
        if self.separator == ",":  # Here "1,5" may be text, so it speaks only for its own column.
            return "."
        # Spreadsheets pair semicolons with decimal commas.
        return next(iter(self.marks.values()), "," if self.separator == ";" else ".")

    def _format_text(self, text: str) -> str:
        sets_the_mark = self.separator != "," and _FRACTION.fullmatch(text)
        if sets_the_mark or self.separator in text or _NEEDS_QUOTES.search(text):
            return _quote(text)
        return text


class CSV(TextSink):
    """A sink that appends rows to a table, with `step` as its first column.

    Missing cells are empty. An array of one element is written as that number, and any other array
    as one cell of JSON. A new name gets a column, by an atomic rewrite that costs about a copy of
    the file. Text that a spreadsheet would run as a formula gets an apostrophe in front.

    Args:
        path: A local file. It and its folders are made at the first row. One that exists is
            continued, with the separator, decimal mark and line ends that it has.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "log.csv")
    ...     sink = CSV(path)
    ...     sink({"loss": 0.5}, 100)
    ...     sink({"loss": 0.25, "eval": {"return": 9}, "q": [1, 2]}, 200)
    ...     print(path.read_text(), end="")
    step,loss,eval/return,q
    100,0.5,,
    200,0.25,9,"[1, 2]"
    """

    _table: _Table | None  # Set whenever the file is read. None if it has no header yet.

    def _write(self, row: Row, step: int) -> None:
        check_row_size(row)
        table = self._table or _Table(",", _Line(0, b"", ["step"], False), step_column=0)
        columns, new_names = table.place(tuple(row))
        cells = [""] * (len(table.names) + len(new_names))
        cells[table.step_column] = str(step)
        for column, value in zip(columns, row.values()):
            cells[column] = table.format_value(value, column)
        line = self._encode(table.separator.join(cells))
        added = "".join(table.separator + table.format_name(name) for name in new_names)
        if self._table is None:
            self._begin(self._encode(f"step{added}") + line)
        elif not new_names:
            self._append(line)
        elif self._path.is_file():
            lines = self._widened(table, added, len(cells))
            write_whole(self._path, itertools.chain(lines, [self._missing_end, line]), self._path)
            self._missing_end = b""
        else:
            cause = f"it is not a regular file, so it cannot get the column {new_names[0]!r}"
            raise self._refusal(cause, "Give every key in the first row")
        table.names += new_names
        self._table = table

    def _begin(self, lines: bytes) -> None:
        """A new file appears whole, since a header cut by a kill would pass for a good one."""
        if os.path.lexists(self._path):
            self._append(lines)
        else:
            temporary = fresh_temporary(self._path)
            append(temporary, lines)
            os.replace(temporary, self._path)

    def _widened(self, table: _Table, added: str, width: int) -> Iterator[bytes]:
        """Copy the file byte for byte, with `added` in its header and empty cells in each row."""
        is_below = False
        for line in self._split(table.separator):
            more = ""
            if is_below and table.is_row(line):
                more = table.separator * (width - len(line.cells))
            elif not is_below and line.step_column() is not None:
                more = added
                is_below = True
            data = line.data.rstrip(b"\r\n") + to_utf8(more) + line_end_of(line.data)
            check_line_size(len(data))
            yield data

    def _parse(self) -> Iterator[tuple[bytes, Label]]:
        self._table = table = self._find_table()
        self._top = 0
        if table is None:
            for line in self._split(","):
                yield line.data, None if line.is_note() else self._torn_header(line)
            return
        lines = self._split(table.separator)
        for line in lines:
            self._top += len(line.data)
            yield line.data, None
            if line.step_column() is not None:
                break
        for line in lines:
            yield line.data, self._read_row(line, table) if table.is_row(line) else None

    def _find_table(self) -> _Table | None:
        """Find the first line that has a step column under any separator, and best as its first."""
        headers = []
        for order, separator in enumerate(_SEPARATORS):
            lines = itertools.filterfalse(_Line.is_note, self._split(separator))
            for line in itertools.islice(lines, _MOST_TITLES + 1):
                column = line.step_column()
                if column is not None:
                    headers.append((line.number, column, order, line))
                is_too_late = headers and line.number >= headers[-1][0]
                if is_too_late or _ROW_OF_NUMBERS.fullmatch(line.data):
                    break
        if not headers:
            return None
        _, column, order, line = min(headers)
        table = _Table(_SEPARATORS[order], line, column)
        for name, following in itertools.pairwise(sorted(table.names)):
            if name == following and name.strip():  # Several columns may have no name.
                raise self._refusal(f"its header has the column {name!r} twice", "Rename one")
        return table

    def _torn_header(self, line: _Line) -> Label:
        """Refuse a line of a file with no header, unless a kill could have left it of ours."""
        may_be_torn = line.is_torn or not line.data.endswith(LINE_ENDS)
        if may_be_torn and b"step,".startswith(line.data.strip(b"\0")[:5]):
            return "torn"
        start = line.data[:60].decode("utf-8-sig", "replace").strip()
        if not line.cells:
            raise self._refusal(f"line {line.number}, {start!r}, has a quote out of place")
        raise self._refusal(
            f"none of its columns is 'step', in line {line.number}, {start!r}, or in a header "
            "below it",
            "If a column holds the steps, call it 'step'",
        )

    def _read_row(self, line: _Line, table: _Table) -> Label:
        width = len(table.names)
        if line.is_torn or (len(line.cells) < width and not line.data.endswith(LINE_ENDS)):
            return "torn"
        if not line.cells:
            raise self._refusal(f"line {line.number} has a quote out of place")
        if len(line.cells) > width:
            cause = f"line {line.number} has {len(line.cells)} cells, but the header has {width}"
            raise self._refusal(cause)
        text = line.cells[table.step_column].strip() if table.step_column < len(line.cells) else ""
        step = _parse_step(text, table.separator)
        if step is None:
            raise self._refusal(
                f"the step on line {line.number} is {text[:40]!r}, not a whole number",
                "Write it in plain digits, remove a line that is not a row",
            )
        table.learn_marks(line)
        return step

    def _split(self, separator: str) -> Iterator[_Line]:
        """Parse the file, and keep the bytes from which the parser made each list of cells."""
        taken: list[bytes] = []
        is_at_end = False

        def texts() -> Iterator[str]:
            nonlocal is_at_end
            size = 0
            for _, data, text in self._lines():
                size = size + len(data) if taken else len(data)
                self._check_stored_size(number, size)
                taken.append(data)
                yield text.replace("\0", _DAMAGE)
            is_at_end = True

        reader = _csv.reader(texts(), delimiter=separator, strict=True)
        while True:
            number = reader.line_num + 1
            try:
                cells = next(reader) or [""]
            except StopIteration:
                return
            except _csv.Error:
                cells = []
            is_damaged = not taken[-1].endswith(LINE_ENDS) and "".join(cells).endswith(_DAMAGE)
            yield _Line(number, b"".join(taken), cells, is_torn=is_at_end or is_damaged)
            taken.clear()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_table": None}


def _parse_step(text: str, separator: str) -> int | None:
    """Return the whole number that `text` spells, or None if it spells none or may spell two."""
    may_group_thousands = "," in text or separator != ","
    if may_group_thousands and _THOUSANDS.fullmatch(text):
        return None
    text = text.replace(",", ".")
    if not _STEP.fullmatch(text):
        return None
    number = decimal.Decimal(text)
    return int(number) if number == int(number) else None


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _guard(text: str, separator: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    other_separators = ",;".replace(separator, "")
    text = re.sub(rf"(?<=[{other_separators}\t\r\n]){_BEFORE_FORMULA}", "'", text)
    return f"'{text}" if _FORMULA.match(text) else text
