"""What CSV and JSONL share: one file of UTF-8 lines, whose end a kill may have torn."""

import abc
import codecs
import math
import os
from collections.abc import Iterator
from pathlib import Path

from rlmetrics._stateful import files
from rlmetrics.sinks._file_sink import FileSink, Record, Survey, UnsafeLogError

LINE_ENDS = (b"\n", b"\r")

Lines = Iterator[tuple[int, bytes]]  # Each with its number, from 1, and its line end.

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class LineLog(FileSink):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(files.as_path("path", path))
        self._line_end = b"\n"
        self._last_line = b""

    @abc.abstractmethod
    def _parse(self, lines: Lines) -> Iterator[Record]:
        """Cut lines into records, and learn the form in which to continue them."""

    def _files(self) -> list[Path]:
        return [self._path]

    def _records(self, file: Path) -> Iterator[Record]:
        self._line_end, self._last_line = b"\n", b""
        return self._parse(self._lines())

    def _prepare(self) -> Survey:
        if self._survey().has_fault:
            self._rewind(math.inf, None)
        known = self._survey()
        if known.fingerprint is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        return known

    def _append(self, data: bytes) -> None:
        files.append(self._path, self._missing_end() + data)
        self._last_line = b""

    def _set_aside(self, file: Path, spans: list[range], has_fault: bool) -> None:
        end = self._missing_end() if spans[-1].stop == file.stat().st_size else b""
        files.set_aside(file, spans, self._line_end if has_fault else end)

    def _missing_end(self) -> bytes:
        """What the file's last line lacks of its line end."""
        line = self._last_line.removeprefix(codecs.BOM_UTF8)
        if line.endswith(b"\r"):
            return b"\n" if self._line_end == b"\r\n" else b""
        return self._line_end if line and not line.endswith(b"\n") else b""

    def _lines(self) -> Lines:
        if not self._path.is_file():  # Missing, or a pipe or a device, which has no past.
            return
        line = b""
        # Latin-1 maps bytes one to one, and lets the io module find all three kinds of line end.
        with open(self._path, encoding="latin-1", newline="") as file:
            for number, text in enumerate(file, 1):
                line = text.encode("latin-1")
                if number == 1 and (
                    line.startswith(_WIDE_MARKS) or (b"\0" in line[:4] and line.strip(b"\0"))
                ):
                    raise self._refusal("its encoding is UTF-16 or UTF-32", "Save it as UTF-8")
                yield number, line
        self._last_line = line

    def _adopt_line_end(self, raw: bytes) -> None:
        self._line_end = raw[len(raw.rstrip(b"\r\n")) :] or b"\n"

    def _decode(self, number: int, raw: bytes) -> str:
        """The text of a record that starts on line `number`, without its line end."""
        try:
            return raw.decode("utf-8-sig" if number == 1 else "utf-8").rstrip("\r\n")
        except UnicodeDecodeError:
            cause = f"the encoding of line {number} is not UTF-8"
            raise self._refusal(cause, "Save it as UTF-8") from None

    def _encode(self, text: str) -> bytes:
        return text.encode("utf-8", "backslashreplace") + self._line_end

    def _refusal(self, cause: str, advice: str = "Mend or remove that line") -> UnsafeLogError:
        return UnsafeLogError(
            f"Cannot continue {self._path}: {cause}. The file is unchanged. "
            f"{advice}, or log to another path."
        )


def torn(number: int, raw: bytes) -> Record:
    """The record of a last row that a kill may have cut short."""
    lines = len(raw.splitlines())
    quote = f" (a quote in it runs on for {lines} lines)" if lines > 1 else ""
    cause = "has no line end, as if a run was killed while writing it"
    return Record(len(raw), fault=f"the last row, at line {number}{quote}, {cause}")
