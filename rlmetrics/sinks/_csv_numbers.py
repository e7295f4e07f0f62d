"""Numbers in a CSV that a spreadsheet may have saved again: steps, and the decimal mark."""

import re

from rlmetrics.sinks._csv_syntax import unquote
from rlmetrics.sinks._lines import FormatError

FRACTION = re.compile(r"\s*[+-]?[0-9]*(?P<mark>[.,])[0-9]+(?:[eE][+-]?[0-9]+)?\s*")

# 1,000 may be one or a thousand.
_THOUSANDS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*")

# A spreadsheet may save 1000000 as 1000000.00 or 1E+06.
_DIGITS = re.compile(r"(?P<whole>[+-]?[0-9]{1,4000})(?:\.0*)?")
_SCIENTIFIC = re.compile(r"[0-9](?:\.[0-9]*)?[eE]\+?[0-9]{1,2}")


def parse_step(text: str, separator: str) -> int | None:
    """Return the whole number that `text` spells, or None if it spells none or may spell two."""
    may_group_thousands = "," in text or separator != ","
    if may_group_thousands and _THOUSANDS.fullmatch(text):
        return None
    text = text.replace(",", ".")
    if match := _DIGITS.fullmatch(text):
        return int(match["whole"])
    if _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return None


class DecimalMarks:
    """Learns from a file's rows whether to write a decimal point or a decimal comma.

    Between commas, "1,5" may as well be text of ours, so it speaks only for its own column. Between
    other separators, we put such text in quotes, and one mark holds for the whole file.
    """

    def __init__(self, separator: str) -> None:
        self._separator = separator
        # For each mark, the columns that use it, each with the first line where it does.
        self._uses: dict[str, dict[int, int]] = {".": {}, ",": {}}

    def learn(self, line_number: int, cells: list[str], *, all_quoted: bool) -> None:
        """Note the marks on one line. `all_quoted` says that even numbers are in quotes."""
        if self._separator == ",":
            self._learn_between_commas(line_number, cells)
            return
        for column, cell in enumerate(cells):
            text = unquote(cell) if all_quoted else cell
            if match := FRACTION.fullmatch(text):
                self._uses[match["mark"]].setdefault(column, line_number)
        self._check_one_mark()

    def _learn_between_commas(self, line_number: int, cells: list[str]) -> None:
        if not any('"' in cell for cell in cells):  # A decimal comma would need quotes.
            return
        for column, cell in enumerate(cells):
            text = unquote(cell)
            match = FRACTION.fullmatch(text)
            if match is None:
                continue
            if match["mark"] == "." or not _THOUSANDS.fullmatch(text):
                self._uses[match["mark"]].setdefault(column, line_number)

    def _check_one_mark(self) -> None:
        point_lines = self._uses["."].values()
        comma_lines = self._uses[","].values()
        if point_lines and comma_lines:
            raise FormatError(
                f"it has a decimal point on line {min(point_lines)} and a decimal comma on line "
                f"{min(comma_lines)}",
                "Use one decimal mark and none for thousands, and put text in quotes",
            )

    def of_column(self, column: int) -> str:
        """Return the mark to write in a column."""
        points = self._uses["."]
        commas = self._uses[","]
        if self._separator == ",":
            uses_comma = column in commas and column not in points
        elif self._separator == ";":
            uses_comma = not points  # Spreadsheets pair semicolons with decimal commas.
        else:
            uses_comma = bool(commas)
        return "," if uses_comma else "."
