"""Rows as comma-separated values, in a file that a spreadsheet may have saved again."""

from __future__ import annotations

import decimal
import functools
import importlib.util
import itertools
import os
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlmetrics.sinks._files import (
    LINE_ENDS,
    LONGEST_LINE,
    Label,
    Line,
    TextSink,
    append,
    check_line_size,
    check_row_size,
    fresh_temporary,
    line_end_of,
    write_whole,
)
from rlmetrics.sinks._rows import Cell, Row, json_text, squeezed, to_utf8

# A vector needs a longer cell than `csv` reads by default. Its only setting for that belongs to the
# whole process, where raising it even for a moment would race with other threads. Each instance of
# the module has its own, so this is one that no one else uses.
_SPEC: Any = importlib.util.find_spec("_csv")
_csv: Any = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(_csv)
_csv.field_size_limit(LONGEST_LINE)

_MOST_TITLES = 100
# It stands for half a character, and for NUL, which a power cut leaves and Python 3.10 refuses.
_DAMAGE = "\ufffd"

# The header is the first line with a cell "step", and the separator is the one beside that cell.
# It may have capitals only as the first, or TensorBoard's export, "Wall time,Step,Value", would
# pass for ours.
_STEP_FIRST = re.compile(r'[ "]*(?i:step)[ "]*(?:(?P<separator>[,;\t|])|\s*$)')
_STEP_LATER = re.compile(r'(?P<separator>[,;\t|])[ "]*step[ "]*(?:(?P=separator)|\s*$)')
_COMMENT = re.compile(r"#(?![,;\t|])")  # A column may be called "#".
_BLANK = re.compile(r'[\s,;|"]*')
_ROW_OF_NUMBERS = re.compile(r"[0-9.eE+-]+(?:[,;\t|] *[0-9.eE+-]+){1,1000}\s*")

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_FRACTION = re.compile(r"\s*[+-]?[0-9]*(?P<mark>[.,])[0-9]+(?:[eE][+-]?[0-9]+)?\s*")
_THOUSANDS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*")  # One, or a thousand?
# A spreadsheet may save 1000000 as 1000000.00 or 1E+06.
_STEP = re.compile(r"[+-]?[0-9]{1,4000}(?:\.0*)?|[0-9](?:\.[0-9]{0,99})?[eE]\+?[0-9]{1,2}")
_JSON_STRING = re.compile(r'".*?(?<!\\)(?:\\\\)*"')  # Up to a quote that is not escaped.

_SIGN = "[=+\\-@\uff1d\uff0b\uff0d\uff20]"  # What starts a formula, with the full-width forms.
# Apostrophes are part of each match, so that two texts never become one.
_FORMULA = re.compile(rf"'*(?:[\t\r]|\s*{_SIGN})")
# A spreadsheet that expects another separator ignores our quotes, and starts cells inside the
# text. A line of plain words after a dash, as in a list, can do no harm there.
_PLAIN_LINE = r"(?<=[\r\n])'* *[+-][\w .,]*(?:[\r\n]|\Z)"
_BEFORE_FORMULA = rf"""(?!{_PLAIN_LINE})(?='*(?:[^\S\t\r\n]|")*{_SIGN})"""


class _Record(NamedTuple):
    """A line of the file, or several where a cell in quotes holds line ends."""

    number: int
    data: bytes
    cells: list[str]
    is_torn: bool


class _Table:
    """The form of a file: its separator, its columns and their decimal marks."""

    def __init__(self, separator: str, names: list[str], header: bytes = b"") -> None:
        self.separator = separator
        self.names = names  # As the file spells them, but for the step's.
        self.step_column = names.index("step")
        self.marks: dict[str, str] = {}
        # A name that someone typed with spaces for looks, or without our apostrophe, serves for
        # the one that we would have written. Spaces inside quotes belong to the name.
        self.stand_ins = {}
        for name in names:
            ours = _guard(name.strip(), separator)
            if ours not in names and name[:1] != "'" and to_utf8(_quote(name)) not in header:
                self.stand_ins[ours] = name

    def learn_marks(self, record: _Record) -> None:
        """Note the decimal mark of each column that has its first fraction in this row."""
        if self.separator == "," and b'"' not in record.data:  # A decimal comma would need quotes.
            return
        for name, cell in zip(self.names, record.cells):
            match = name not in self.marks and _FRACTION.fullmatch(cell)
            if match and not _THOUSANDS.fullmatch(cell):
                self.marks[name] = match["mark"]

    def may_be_row(self, line: bytes) -> bool:
        """Whether a line inside an open quote has a step and all cells, unlike one of prose."""
        cells = line.split(self.separator.encode())
        return len(cells) >= len(self.names) and cells[self.step_column].strip().isdigit()

    def format_row(self, row: Row, step: int) -> tuple[str, list[str]]:
        """Return the line of a row, and the names that the header must gain first."""
        cells: Row = {"step": step}
        for key, cell in row.items():
            name = _column_name(key, self.separator)
            while name in cells:  # Only keys that UTF-8 cannot hold can meet.
                name += "\\"
            cells[name] = cell
        for ours, theirs in self.stand_ins.items():
            if ours in cells and theirs not in cells and ours not in self.names:
                cells[theirs] = cells.pop(ours)
        texts = [self._format_cell(name, cells.pop(name, None)) for name in self.names]
        texts += [self._format_cell(name, cell) for name, cell in cells.items()]
        return self.separator.join(texts), list(cells)

    def format_name(self, name: str) -> str:
        return _quote(name) if name != name.strip() else self._format_text(name)

    def _format_cell(self, name: str, cell: Cell) -> str:
        if type(cell) is float and self.separator == "," and not self.marks:  # The usual case.
            return repr(cell)
        cell = squeezed(cell)
        if isinstance(cell, float | int):
            text = repr(cell).replace(".", self.marks.get(name) or self._usual_mark())
            return _quote(text) if self.separator in text else text
        if isinstance(cell, list | np.ndarray):
            # An apostrophe outside its strings, as before a negative number, would spoil the JSON.
            text = _JSON_STRING.sub(lambda match: _guard(match[0], self.separator), json_text(cell))
            return self._format_text(text)
        return "" if cell is None else self._format_text(_guard(cell, self.separator))

    def _usual_mark(self) -> str:
        if self.separator == ",":  # Here "1,5" may be text, so it speaks only for its own column.
            return "."
        if self.marks:
            return statistics.mode(self.marks.values())
        return "," if self.separator == ";" else "."  # As spreadsheets pair them.

    def _format_text(self, text: str) -> str:
        return _quote(text) if self.separator in text or _NEEDS_QUOTES.search(text) else text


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
        table = self._table or _Table(",", ["step"])
        text, new_names = table.format_row(row, step)
        line = self._encode(text)
        added = "".join(table.separator + table.format_name(name) for name in new_names)
        if self._table is None:
            self._begin(self._encode(f"step{added}") + line)
        elif not new_names:
            self._append(line)
        elif self._path.is_file():
            lines = self._widened(added, table.separator * len(new_names))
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

    def _widened(self, header_end: str, row_end: str) -> Iterator[bytes]:
        """Copy the file byte for byte, with more at the end of its header and of each row."""
        for data, label in self._parse():
            if label is not None:
                more = header_end if label == "header" else row_end
                data = data.rstrip(b"\r\n") + to_utf8(more) + line_end_of(data)
                check_line_size(len(data))
            yield data

    def _parse(self) -> Iterator[tuple[bytes, Label]]:
        titles = []
        lines = self._lines()
        for number, data, text in lines:
            if _COMMENT.match(text) or _BLANK.fullmatch(text):
                pass
            elif match := _STEP_FIRST.match(text) or _STEP_LATER.search(text):
                if text.count('"', 0, match.start()) % 2:
                    cause = f"a name before 'step' in line {number} has a line end or a lone quote"
                    raise self._refusal(cause, "Make 'step' the first column")
                from_here = itertools.chain([(number, data, text)], lines)
                yield from self._parse_table(from_here, match["separator"] or ",")
                return
            else:
                titles.append(f"line {number}, {text[:60].strip()!r}")
                if len(titles) > _MOST_TITLES or _ROW_OF_NUMBERS.fullmatch(text):
                    break
            yield data, None
        if titles:
            cause = f"none of its columns is 'step', in {titles[0]}, or in a header below it"
            raise self._refusal(cause, "If a column holds the steps, call it 'step'")
        self._table = None

    def _parse_table(self, lines: Iterator[Line], separator: str) -> Iterator[tuple[bytes, Label]]:
        header = next(self._records(lines, separator))
        table = _Table(separator, self._read_names(header), header.data)
        yield header.data, "header"
        # Unless the step comes first, a "#" may just as well start a row's first cell.
        for record in self._records(lines, separator, has_comments=table.step_column == 0):
            yield record.data, self._read_row(record, table)
        self._table = table

    def _read_names(self, header: _Record) -> list[str]:
        names = header.cells
        if "step" not in names:
            bare_names = [name.strip() for name in names]
            bare_names[0] = bare_names[0].lower()
            if "step" not in bare_names:
                raise self._refusal(f"line {header.number} has a quote out of place")
            # A metric called "Step" will need a column of its own.
            names[bare_names.index("step")] = "step"
        for name, following in itertools.pairwise(sorted(names)):
            if name == following and name.strip():  # Several columns may have no name.
                raise self._refusal(f"its header has the column {name!r} twice", "Rename one")
        return names

    def _read_row(self, record: _Record, table: _Table) -> Label:
        number, data, cells, is_torn = record
        width = len(table.names)
        if not is_torn and not any(map(str.strip, cells)):
            return None
        if is_torn and any(map(table.may_be_row, data.splitlines()[1:])):
            raise self._refusal(f"line {number} opens a quote that runs over what may be rows")
        if is_torn or (len(cells) < width and not data.endswith(LINE_ENDS)):
            return "torn"
        if len(cells) > width:
            raise self._refusal(f"line {number} has {len(cells)} cells, but the header has {width}")
        text = cells[table.step_column].strip() if table.step_column < len(cells) else ""
        step = _parse_step(text, table.separator)
        if step is None:
            raise self._refusal(
                f"the step on line {number} is {text[:40]!r}, not a whole number",
                "Write it in plain digits, remove a line that is not a row",
            )
        table.learn_marks(record)
        return step

    def _records(
        self, lines: Iterator[Line], separator: str, *, has_comments: bool = False
    ) -> Iterator[_Record]:
        """Parse lines, and keep the bytes from which the parser made each list of cells."""
        taken = bytearray()

        def texts(first: str) -> Iterator[str]:
            """The parser asks for a further line only while a quote is open."""
            yield first.replace("\0", _DAMAGE)
            for _, data, text in lines:
                taken.extend(data)
                self._check_stored_size(number, len(taken))
                yield text.replace("\0", _DAMAGE)
            raise EOFError

        for number, data, text in lines:
            taken[:] = data
            if has_comments and _COMMENT.match(text):
                text = ""
            try:
                cells = next(_csv.reader(texts(text), delimiter=separator, strict=True))
                is_torn = not taken.endswith(LINE_ENDS) and "".join(cells).endswith(_DAMAGE)
            except (EOFError, _csv.Error) as error:
                if isinstance(error, _csv.Error) and taken.endswith(LINE_ENDS):
                    raise self._refusal(f"line {number} has a quote out of place") from None
                cells = [""]
                is_torn = True
            yield _Record(number, bytes(taken), cells, is_torn)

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


@functools.lru_cache(maxsize=4096)
def _column_name(key: str, separator: str) -> str:
    return _guard(to_utf8(key).decode().replace("\0", _DAMAGE), separator)


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _guard(text: str, separator: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    other_separators = ",;".replace(separator, "")
    text = re.sub(rf"(?<=[{other_separators}\t\r\n]){_BEFORE_FORMULA}", "'", text)
    return f"'{text}" if _FORMULA.match(text) else text
