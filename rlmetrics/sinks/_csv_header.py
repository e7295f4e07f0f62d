"""The header of a CSV: which column has which name, and how a row is written below it."""

import copy
import re
from typing import NamedTuple

from rlmetrics.sinks._csv_formulas import guard, unguard
from rlmetrics.sinks._csv_numbers import FRACTION, DecimalMarks
from rlmetrics.sinks._csv_syntax import SEPARATORS, is_quoted, quote, split_cells, unquote
from rlmetrics.sinks._lines import FormatError
from rlmetrics.sinks._rows import to_utf8

Value = float | str | None  # What a row gives a column. A cell here is the text in the file.

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


class Placement(NamedTuple):
    """Where the values of a row go."""

    by_column: dict[int, Value]
    new_names: list[str]  # The columns that the header must gain first, in order.


class Header:
    """The columns of a file, with its separator and the decimal marks that its rows use."""

    def __init__(self, separator: str, cells: list[str], step_column: int) -> None:
        self.separator = separator
        self.step_column = step_column
        self.decimal_marks = DecimalMarks(separator)
        self.cells: list[str] = []  # As they are spelled in the file.
        self._columns: dict[str, int] = {}
        # The columns whose names have spaces around them, by their names without those.
        self._padded_columns: dict[str, tuple[int, ...]] = {}
        for cell in cells:
            self._add_column(cell)

    def _add_column(self, cell: str) -> None:
        column = len(self.cells)
        self.cells.append(cell)
        name = unguard(unquote(cell), self.separator)
        if column == self.step_column and name != "step":  # A metric "Step" needs its own column.
            return
        if name in self._columns and name.strip():  # Several columns may have no name.
            raise FormatError(f"its header has the column {name!r} twice", "Rename one")
        self._columns.setdefault(name, column)
        if not is_quoted(cell) and cell != cell.strip():
            bare_name = unguard(cell.strip(), self.separator)
            self._padded_columns[bare_name] = (*self._padded_columns.get(bare_name, ()), column)

    def extended(self, names: list[str]) -> "Header":
        """Return a header with more columns. This one stays right if the file cannot get them."""
        wider = copy.copy(self)
        wider.cells = self.cells.copy()
        wider._columns = self._columns.copy()
        wider._padded_columns = self._padded_columns.copy()
        for name in names:
            wider._add_column(_format_name(name, self.separator))
        return wider

    def text(self) -> str:
        """Return the header as it stands in the file, without a line end."""
        return self.separator.join(self.cells)

    def place(self, row: dict[str, Value], step: int) -> Placement:
        """Give each value the column of its name, or else a padded one, or else a new one."""
        by_column: dict[int, Value] = {self.step_column: step}
        unplaced = {}
        for name, value in _with_encodable_names(row).items():
            if name in self._columns:
                by_column[self._columns[name]] = value
            else:
                unplaced[name] = value
        new_names: list[str] = []
        for name, value in unplaced.items():
            padded = self._padded_columns.get(name, ())
            free = [column for column in padded if column not in by_column]
            if free:
                by_column[free[0]] = value
            else:
                by_column[len(self.cells) + len(new_names)] = value
                new_names.append(name)
        return Placement(by_column, new_names)

    def format_row(self, by_column: dict[int, Value]) -> str:
        """Return the text of a row, without a line end."""
        cells = [""] * len(self.cells)
        for column, value in by_column.items():
            if isinstance(value, str):
                cells[column] = _format_text(value, self.separator)
            elif value is not None:
                mark = self.decimal_marks.of_column(column)
                cells[column] = _format_number(value, self.separator, mark)
        return self.separator.join(cells)


def new_header() -> Header:
    """Return the header that a new file starts from."""
    return Header(",", ["step"], step_column=0)


def parse_header(text: str) -> Header | None:
    """Read a line as a header, or return None if it has no column for the step.

    A separator that puts the step first is preferred to one that puts it elsewhere.
    """
    with_step_elsewhere = []
    for separator in SEPARATORS:
        cells = split_cells(text, separator)
        if cells is None:
            continue
        step_column = _find_step_column(cells)
        if step_column == 0:
            return Header(separator, cells, step_column)
        if step_column is not None:
            with_step_elsewhere.append((separator, cells, step_column))
    if with_step_elsewhere:
        return Header(*with_step_elsewhere[0])
    return None


def _find_step_column(cells: list[str]) -> int | None:
    exact = [unquote(cell) for cell in cells]
    if "step" in exact:
        return exact.index("step")
    stripped = [cell.strip() for cell in cells]
    if "step" in stripped:
        return stripped.index("step")
    # Not in other columns, or TensorBoard's export, "Wall time,Step,Value", would pass for ours.
    if exact[0].strip().lower() == "step":
        return 0
    return None


def _with_encodable_names(row: dict[str, Value]) -> dict[str, Value]:
    """Return the row with its names as UTF-8 will spell them, and still all different."""
    if "".join(row).isascii():
        return row
    spelled: dict[str, Value] = {}
    for name, value in row.items():
        spelling = to_utf8(name).decode()
        while spelling in spelled:
            spelling += "\\"
        spelled[spelling] = value
    return spelled


def _format_name(name: str, separator: str) -> str:
    cell = _format_text(name, separator)
    # Spaces around a name go in quotes, to tell them from those that someone typed for looks.
    if name != name.strip() and not is_quoted(cell):
        return quote(cell)
    return cell


def _format_text(text: str, separator: str) -> str:
    text = guard(text, separator)
    if separator in text or _NEEDS_QUOTES.search(text):
        return quote(text)
    if separator != "," and FRACTION.fullmatch(text):  # Bare, it would set the decimal mark.
        return quote(text)
    return text


def _format_number(number: float, separator: str, decimal_mark: str) -> str:
    text = repr(number).replace(".", decimal_mark)
    if separator in text:
        return quote(text)
    return text
