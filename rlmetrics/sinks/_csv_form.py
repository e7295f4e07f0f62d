"""The form of a CSV file, worked out from its header and its numbers, and rows in that form."""

import collections
import dataclasses
import re

from rlmetrics.sinks import _csv_syntax as syntax
from rlmetrics.sinks._rows import Row

# A spreadsheet may save 1000000 as 1000000.00 or 1E+06.
_WHOLE = re.compile(r"([+-]?[0-9]{1,4000})(?:\.0*)?|([0-9](?:\.[0-9]*)?[eE]\+?[0-9]{1,2})")


class FormError(Exception):
    """Its arguments are why a line does not fit, and perhaps what to do about it."""


@dataclasses.dataclass
class Form:
    separator: str = ","
    header: list[str] = dataclasses.field(default_factory=lambda: ["step"])  # As they are spelled.
    step_column: int = 0
    # For each decimal mark, the columns that use it, each with a line where it does.
    marks: dict[str, dict[int, int]] = dataclasses.field(default_factory=lambda: {".": {}, ",": {}})

    def __post_init__(self) -> None:
        self._exact: dict[str, int] = {}
        self._loose: dict[str, list[int]] = collections.defaultdict(list)
        for column, cell in enumerate(self.header):
            name = syntax.unguard(syntax.unquote(cell), self.separator)
            is_step = column == self.step_column
            if is_step and name != "step":
                continue
            if self._exact.setdefault(name, column) != column and name.strip():
                raise FormError(f"its header has the column {name!r} twice", "Rename one")
            if not syntax.is_quoted(cell) and cell != cell.strip():
                self._loose[syntax.unguard(cell.strip(), self.separator)].append(column)

    @classmethod
    def of_header(cls, text: str) -> "Form | None":
        """The form that a line gives as a header, or None if it has no column for the step."""
        found = []
        for separator in syntax.SEPARATORS:
            cells = syntax.split_cells(text, separator) or [""]
            exact = [column for column, cell in enumerate(cells) if syntax.unquote(cell) == "step"]
            padded = [column for column, cell in enumerate(cells) if cell.strip() == "step"]
            # Not elsewhere, or TensorBoard's export, "Wall time,Step,Value", would pass for ours.
            first = [0] if syntax.unquote(cells[0]).strip().lower() == "step" else []
            found += [(separator, cells, column) for column in (exact + padded + first)[:1]]
        return cls(*min(found, key=lambda form: form[2] > 0)) if found else None

    def read(self, number: int, cells: list[str]) -> int:
        """Return the step of the row on line `number`, and note its decimal marks."""
        if len(cells) > len(self.header):
            raise FormError(
                f"line {number} has {len(cells)} cells, but the header has {len(self.header)}"
            )
        cell = cells[self.step_column] if self.step_column < len(cells) else ""
        text = syntax.unquote(cell).strip()
        if syntax.THOUSANDS.fullmatch(text) and ("," in text or self.separator != ","):
            match = None
        else:
            match = _WHOLE.fullmatch(text.replace(",", "."))
        if not match or not (match[1] or float(match[2]).is_integer()):
            raise FormError(
                f"the step on line {number} is {text[:40]!r}, not a whole number",
                "Write it in plain digits, or remove a line that is not a row",
            )
        if self.separator != "," or any('"' in other for other in cells):
            self._note_marks(number, cells, all_quoted=syntax.is_quoted(cell))
        return int(match[1] or float(match[2]))

    def _note_marks(self, number: int, cells: list[str], *, all_quoted: bool) -> None:
        """Under commas, "1,5" may as well be text of ours, so it speaks only for its own column."""
        under_commas = self.separator == ","
        for column, cell in enumerate(cells):
            text = syntax.unquote(cell) if all_quoted or under_commas else cell
            match = syntax.FRACTION.fullmatch(text)
            if match and not (
                under_commas and match[1] == "," and syntax.THOUSANDS.fullmatch(text)
            ):
                self.marks[match[1]].setdefault(column, number)
        if not under_commas and all(self.marks.values()):
            point, comma = (min(self.marks[mark].values()) for mark in ".,")
            raise FormError(
                f"it has a decimal point on line {point} and a decimal comma on line {comma}",
                "Use one decimal mark and none for thousands, and put text in quotes",
            )

    def _mark(self, column: int) -> str:
        points, commas = self.marks["."], self.marks[","]
        if self.separator == ",":
            return "," if column in commas and column not in points else "."
        return "," if commas or (self.separator == ";" and not points) else "."

    def fit(self, row: Row, step: int) -> tuple["Form", str]:
        """The line for a row, and this form with any columns that it needs added."""
        if not "".join(row).isascii():
            row = _encodable(row)
        cells = {self._exact[name]: value for name, value in row.items() if name in self._exact}
        cells[self.step_column] = step
        others = {name: value for name, value in row.items() if name not in self._exact}
        new: list[str] = []
        for name, value in others.items():
            free = (column for column in self._loose.get(name, ()) if column not in cells)
            column = next(free, len(self.header) + len(new))
            if column >= len(self.header):
                new.append(syntax.format_name(name, self.separator))
            cells[column] = value
        form = dataclasses.replace(self, header=self.header + new) if new else self
        line = (
            syntax.format_cell(cells.get(column), self.separator, self._mark(column))
            for column in range(len(form.header))
        )
        return form, self.separator.join(line)


def _encodable(row: Row) -> Row:
    """The row with its names as UTF-8 will spell them, and still all different."""
    spelled: Row = {}
    for name, value in row.items():
        name = name.encode(errors="backslashreplace").decode()
        while name in spelled:
            name += "\\"
        spelled[name] = value
    return spelled
