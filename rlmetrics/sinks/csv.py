"""Rows as comma-separated values."""

import codecs
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._stateful import files
from rlmetrics.sinks._csv_form import Form, FormError
from rlmetrics.sinks._csv_syntax import SEPARATORS, split_cells, unquote
from rlmetrics.sinks._file_sink import Record
from rlmetrics.sinks._line_log import LINE_ENDS, LineLog, Lines, torn
from rlmetrics.sinks._rows import Row

_MAX_TITLE_LINES = 100
_NUMBERS = re.compile(r"[0-9.eE+-]+(?:[,;\t|] *[0-9.eE+-]+)+")
_COMMENT = re.compile(r"#(?![,;\t|])")  # A column may be called "#".


class CSV(LineLog):
    """Appends rows to a table with `step` first. Missing cells are empty; arrays are left out.

    A column that comes late is added by an atomic rewrite. Text that a spreadsheet would run as a
    formula gets an apostrophe in front. A file that was saved again is continued in its own form.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "log.csv")
    ...     sink = CSV(path)
    ...     sink({"loss": 0.5}, 100)
    ...     sink({"loss": 0.25, "eval": {"return": 9}}, 200)
    ...     print(path.read_text(), end="")
    step,loss,eval/return
    100,0.5,
    200,0.25,9
    """

    _form: Form | None  # As `_parse` found it in the file; None if that has no header yet.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_form": None}

    def _write(self, row: Row, step: int) -> None:
        values = {name: value for name, value in row.items() if not isinstance(value, np.ndarray)}
        form, text = (self._form or Form()).fit(values, step)
        line = self._encode(text)
        if self._form is None:
            self._append(self._encode(form.separator.join(form.header)) + line)
        elif form is self._form:
            self._append(line)
        else:
            new = form.header[len(self._form.header) :]
            if not self._path.is_file():
                cause = f"it is not a regular file, so it cannot get the column {new[0]!r}"
                raise self._refusal(cause, "Give every key in the first row")
            files.rewrite(self._path, itertools.chain(self._widened(self._form, new), [line]))
            self._last_line = b""
        self._form = form

    def _widened(self, form: Form, new: list[str]) -> Iterator[bytes]:
        """The file's records with the `new` columns, and otherwise byte for byte."""
        for raw, record, _, cells in self._read(self._lines()):
            if cells:
                added = new if record.step is None else [""] * len(new)
                padding = [""] * (len(form.header) + 1 - len(cells))
                raw = raw.rstrip(b"\r\n") + self._encode(form.separator.join(padding + added))
            yield raw
        if not cells:
            yield self._missing_end()

    def _parse(self, lines: Lines) -> Iterator[Record]:
        self._form = None
        for raw, record, form, _ in self._read(lines):
            if self._form is None and record.fault is None:
                self._adopt_line_end(raw)
                self._form = form
            yield record

    def _read(self, lines: Lines) -> Iterator[tuple[bytes, Record, Form | None, list[str]]]:
        """Each record with the form so far, and its cells if it is the header or a row."""
        form, titles = None, list[tuple[int, str]]()
        try:
            for number, line in lines:
                raw, whole = _complete(line, lines, form.separator if form else SEPARATORS)
                content, cells = raw.removeprefix(codecs.BOM_UTF8), list[str]()
                record = Record(len(raw))
                if not content.strip():
                    pass
                elif not whole and (form or b"step,".startswith(content.strip(b"\0")[:5])):
                    record = torn(number, raw)
                elif form:
                    cells = _cells(number, self._decode(number, raw), form)
                    record = Record(len(raw), form.read(number, cells) if cells else None)
                elif not _COMMENT.match(text := self._decode(number, raw)):
                    if form := Form.of_header(text):
                        cells = form.header
                    else:
                        titles.append((number, text))
                        if _NUMBERS.fullmatch(text) or len(titles) > _MAX_TITLE_LINES:
                            break
                yield raw, record, form, cells
            if titles and not form:
                raise _no_header(*titles[0])
        except FormError as error:
            raise self._refusal(*error.args) from None


def _complete(line: bytes, lines: Lines, separators: str) -> tuple[bytes, bool]:
    """The record that starts with `line`, and whether it ends as it should.

    A line end inside quotes belongs to a cell.
    """
    if not line.count(b'"') % 2:
        return line, line.endswith(LINE_ENDS)
    closed = line.decode("utf-8-sig", "replace") + '"'
    if not any(split_cells(closed, separator) for separator in separators):
        return line, line.endswith(LINE_ENDS)  # This quote opens no cell.
    parts = [line]
    for _, following in lines:
        parts.append(following)
        if following.count(b'"') % 2:
            return b"".join(parts), following.endswith(LINE_ENDS)
    return b"".join(parts), False


def _cells(number: int, text: str, form: Form) -> list[str]:
    """A row's cells, or none for an empty row or a comment."""
    if form.step_column == 0 and _COMMENT.match(text):
        return []
    cells = split_cells(text, form.separator)
    if cells is None:
        raise FormError(f"line {number} has a quote out of place")
    return cells if any(unquote(cell).strip() for cell in cells) else []


def _no_header(number: int, text: str) -> FormError:
    if not any(split_cells(text, separator) for separator in SEPARATORS):
        return FormError(f"line {number} has a quote out of place")
    return FormError(
        f"no column is called 'step', in line {number}, {text[:60]!r}, or in a header below it",
        "Rename the column that holds the steps to 'step'",
    )
