"""The rows that one sink has yet to take, so that no full disk or Ctrl-C costs a row."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from rlmetrics._engine import states
from rlmetrics.sinks._files import FileSink, Position, SavedStep, UnsafeLogError
from rlmetrics.sinks._rows import Row, Sink, as_cell, copy_row
from rlmetrics.sinks.console import Console

ROW_LIMIT = 1000
NO_ROW = -1  # The greatest step of a log that is empty.

# Something is wrong with the disk or the file and not with the row, so a later try may work.
_RECOVERABLE = (OSError, UnsafeLogError)


@dataclasses.dataclass(frozen=True, eq=False)
class QueuedRow:
    """A row on its way to a sink. It equals only itself."""

    row: Row
    step: int


class Outbox:
    """Hands rows to a sink in order, and keeps those that it cannot take yet.

    After a call that did not return, a built-in file is asked whether it has the row. No other
    sink can tell, so it is taken to have it, unless it raised `OSError`.
    """

    def __init__(self, sink: Sink, last_step: int) -> None:
        self.sink = sink
        self.file = sink if isinstance(sink, FileSink) else None  # If it can be asked for its end.
        self._last_step = last_step  # The greatest that the sink has taken.
        self._rows: list[QueuedRow] = []
        self._rewinds: list[int] = []  # To be made before the next row.
        # The row that was last handed over, and where the log ended before. The row has arrived if
        # the log ends elsewhere now. None in place of that end means that it counts as arrived.
        self._attempt: tuple[QueuedRow, Position | None] | None = None
        self._step_found: int | None = None  # The file's greatest, before it got a row from here.

    def add(self, queued: QueuedRow) -> None:
        """Queue a row. Doing so again before a flush changes nothing."""
        if queued not in self._rows:
            self._rows.append(queued)

    def unwritten(self) -> list[QueuedRow]:
        """Take the last attempt's row off the queue if it has arrived, and return the rest."""
        if self._attempt and self._attempt[0] in self._rows:
            queued, end_before = self._attempt
            with contextlib.suppress(*_RECOVERABLE):
                if end_before is None or end_before != self._end():
                    self._last_step = max(self._last_step, queued.step)
                    self._rows.remove(queued)
        return self._rows

    def _end(self) -> Position | None:
        return None if self.file is None else self.file._contents().end

    def step_of_another_run(self) -> int:
        """Return the greatest step that the file has, and had before it got a row from here."""
        if self.file is None:
            return NO_ROW
        greatest = self.file._contents().greatest_step
        if self._step_found is None:
            self._step_found = greatest
        return min(greatest, self._step_found)

    def flush(self, *, rewind_now: bool = False) -> None:
        """Deliver the waiting rows. Rewinds wait for a row, unless `rewind_now` is set."""
        while self.unwritten() or (rewind_now and self._rewinds):
            if self._rewinds:
                step = self._rewinds[0]
                if hasattr(self.sink, "rewind"):
                    self.sink.rewind(step)
                self._rewinds.remove(step)
            else:
                self._send(self._rows[0])

    def _send(self, queued: QueuedRow) -> None:
        if self._step_found is None:
            self.step_of_another_run()  # It must be noted before a row of ours is in the file.
        row = copy_row(queued.row)
        end_before = self._end()
        self._attempt = queued, end_before
        try:
            self.sink(row, queued.step)
        except _RECOVERABLE:
            if self._end() == end_before:
                self._attempt = None
                if queued not in self._rows:  # The sink called back, and was taken to have it.
                    self._rows.insert(0, queued)
            raise
        except Exception:
            # Only another try can tell a signal handler's error from one that the row causes.
            if queued in self.unwritten():
                with contextlib.suppress(Exception):
                    self.sink(copy_row(queued.row), queued.step)
            self._attempt = queued, None  # Given up, so that it blocks no other row.
            raise
        self._attempt = queued, None

    def flush_or_explain(self) -> None:
        """As `flush`, with an error that counts the rows, and that any rank can unpickle."""
        try:
            self.flush()
        except OSError as error:
            message = f"{self.sink!r} still has {len(self._rows)} unwritten rows: {error}"
            raise (OSError(error.errno, message) if error.errno else OSError(message)) from error

    def close(self) -> None:
        """Try the waiting rows once more, and close the sink whatever comes of that."""
        try:
            self.flush_or_explain()
        finally:
            if hasattr(self.sink, "close"):
                self.sink.close()

    def rewind(self, step: int) -> None:
        """Have the next flush take the sink back to `step`."""
        self._rows = [queued for queued in self.unwritten() if queued.step <= step]
        self._last_step = min(self._last_step, step)
        self._rewinds.append(step)

    def name(self) -> str:
        """Return what a state calls this sink. Sinks with the same name go by their order."""
        if self.file is not None:
            return f"{type(self.file).__name__} {self.file._path.name}"
        return "Console" if isinstance(self.sink, Console) else "other"

    def save(self) -> dict[str, Any]:
        """Return what the sink has, and what it has yet to take, in JSON types."""
        held = [[queued.step, self._encode(queued.row)] for queued in self.unwritten()]
        position = None
        if self._rewinds:  # The log still has rows that are to go.
            position = getattr(self._rewinds[-1], "position", None)
        else:
            with contextlib.suppress(*_RECOVERABLE):
                position = self._end()
        tally = None if position is None else list(position)
        return {"sink": self.name(), "step": int(self._last_step), "tally": tally, "held": held}

    def _encode(self, row: Row) -> list[list[object]]:
        """Return pairs, since a JSON writer may sort a dict. What JSON cannot hold is left out."""
        pairs: list[list[object]] = []
        for name, value in row.items():
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                if isinstance(self.sink, FileSink | Console):
                    value = as_cell(value)  # That is all that they would write of it.
                pairs.append([name, states.encode(value)])
        return pairs

    def load(self, entry: Mapping[str, Any] | None, last_row_step: int) -> None:
        """Go back to what `save` gave or, in a state with no entry for this sink, to its step."""
        if entry is None:
            step = last_row_step
            self.rewind(step)
        else:
            step = entry["step"]
            if entry["tally"] is not None:
                step = SavedStep(step)
                step.position = tuple(entry["tally"])
            self._rows = [
                QueuedRow({name: states.decode(value) for name, value in pairs}, held_step)
                for held_step, pairs in entry["held"]
            ]
        self._last_step = step
        self._rewinds = [step]
