"""The rows that one sink has yet to take, so that no full disk or Ctrl-C costs a row."""

import collections
import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rlmetrics._base.checks import whole_number
from rlmetrics._engine import states
from rlmetrics._engine.lock import Lock, NestedCallError
from rlmetrics.sinks._file_sink import FileSink, UnsafeLogError
from rlmetrics.sinks._rows import Row, Sink, copy_row, plain_row
from rlmetrics.sinks._segments import Position, SavedStep, position_of
from rlmetrics.sinks.console import Console

ROW_LIMIT = 1000

# Something is wrong with the disk or the file and not with the row, so a later try may work.
_RECOVERABLE = (OSError, UnsafeLogError)


class QueuedRow(NamedTuple):
    """A row on its way to a sink."""

    row: Row
    step: int
    previous_step: int  # The greatest step of the rows before it.


class _Attempt(NamedTuple):
    """The row that was last handed to the sink, in a call that may not have returned."""

    queued: QueuedRow
    end_before: Position | None  # Where the log ended. With None, the row counts as taken.


class Outbox:
    """Hands rows to a sink in order, and keeps those that it cannot take yet.

    After a call that did not return, a built-in file sink is asked whether it has the row. No
    other sink can tell, so it is taken to have it, unless it raised `OSError`.
    """

    def __init__(
        self, sink: Sink, rows: Iterable[QueuedRow] = (), rewinds: Iterable[int] = ()
    ) -> None:
        self.sink = sink
        self.lost = 0  # How many rows were dropped because too many were waiting.
        self._queue = collections.deque(rows)
        self._rewinds = list(rewinds)  # To be made before the next row.
        self._attempt: _Attempt | None = None
        self._flushing = Lock("Logger")

    def add(self, queued: QueuedRow) -> None:
        """Queue a row. Doing so again before a flush changes nothing."""
        if not self._queue or self._queue[-1] is not queued:
            self._queue.append(queued)

    def unwritten(self) -> list[QueuedRow]:
        """Return the rows that the sink does not have."""
        rows = list(self._queue)
        with contextlib.suppress(*_RECOVERABLE):
            if self._sink_has_first_row():
                return rows[1:]
        return rows

    def _sink_has_first_row(self) -> bool:
        """Tell whether a flush was cut short after the sink took a row that is still queued."""
        attempt = self._attempt
        if attempt is None or not self._queue or attempt.queued is not self._queue[0]:
            return False
        end = self._end_of_log()
        if end is None or attempt.end_before is None:  # It cannot tell, or the row was given up.
            return True
        return end.rows > attempt.end_before.rows

    def _end_of_log(self) -> Position | None:
        if isinstance(self.sink, FileSink):
            return self.sink._end_position()
        return None

    def flush(self, *, rewind_now: bool = False) -> None:
        """Deliver the waiting rows, unless this is a call from inside a flush, which will.

        Rewinds wait until there is a row to write, unless `rewind_now` is set.
        """
        if self._flushing.is_held():
            return
        with self._flushing:
            try:
                if self._sink_has_first_row():
                    self._queue.popleft()
                if self._queue or rewind_now:
                    self._send_rewinds()
                self._send_rows()
            finally:
                while len(self._queue) > ROW_LIMIT:
                    self._queue.popleft()
                    self.lost += 1

    def _send_rewinds(self) -> None:
        while self._rewinds:
            if hasattr(self.sink, "rewind"):
                self.sink.rewind(self._rewinds[0])
            if self._rewinds:  # The sink may have called back, and had this outbox discarded.
                del self._rewinds[0]

    def _send_rows(self) -> None:
        while self._queue:
            self._send(self._queue[0])
            if self._queue:  # As in `_send_rewinds`.
                self._queue.popleft()

    def _send(self, queued: QueuedRow, *, is_retry: bool = False) -> None:
        row = copy_row(queued.row)
        end_before = self._end_of_log()
        self._attempt = _Attempt(queued, end_before)
        try:
            self.sink(row, queued.step)
        except _RECOVERABLE:
            if self._end_of_log() == end_before:
                self._attempt = None  # The row stays queued.
            raise
        except Exception as error:
            # Only another try can tell a signal handler's error from one that the row causes.
            if not is_retry and self._can_retry(error, end_before):
                with contextlib.suppress(Exception):
                    self._send(queued, is_retry=True)
            else:
                self._attempt = _Attempt(queued, None)  # Given up, so that it blocks no other row.
            raise

    def _can_retry(self, error: Exception, end_before: Position | None) -> bool:
        """A subclass would see the second try, so it gets one only for a handler's refused call."""
        is_built_in = type(self.sink).__call__ is FileSink.__call__
        if not (is_built_in or type(error) is NestedCallError):
            return False
        return end_before is not None and self._end_of_log() == end_before

    def close(self) -> None:
        """Try the waiting rows once more, and close the sink whatever comes of that."""
        self._check_not_flushing()
        try:
            self.flush()
        except OSError as error:
            message = f"{self.sink!r} still has {len(self._queue)} unwritten rows: {error}"
            if error.errno:
                raise OSError(error.errno, message) from error
            raise OSError(message) from error
        finally:
            if hasattr(self.sink, "close"):
                self.sink.close()

    def _check_not_flushing(self) -> None:
        """Refuse a signal handler that would close or replace this outbox in mid-row.

        Only for a file sink is that sure to be a handler. Any other sink may call back by itself.
        """
        if isinstance(self.sink, FileSink):
            self._flushing.not_nested()  # It raises if this thread is flushing.

    # A rewind or a load makes new outboxes, so that a Logger can switch to them in one step.

    def rewound(self, step: int) -> "Outbox":
        """Return an outbox that goes back to `step`, after the rewinds that are waiting here."""
        self._check_not_flushing()
        # Of two steps the lower one serves for both. A position cannot be compared with a step.
        to_positions = [rewind for rewind in self._rewinds if isinstance(rewind, SavedStep)]
        to_steps = [rewind for rewind in self._rewinds if not isinstance(rewind, SavedStep)]
        earliest = min([step, *to_steps])
        return Outbox(self.sink, self._unwritten_up_to(step), [*to_positions, earliest])

    def loaded_without_entry(self, step: int) -> "Outbox":
        """Return an outbox for a state that ends at `step`, and has no entry for this sink."""
        self._check_not_flushing()
        return Outbox(self.sink, self._unwritten_up_to(step), [step])

    def loaded(self, entry: Mapping[str, Any]) -> "Outbox":
        """Return an outbox that takes the sink back to what `save` gave."""
        self._check_not_flushing()
        step = whole_number("step", entry["step"])
        rewind = step
        if entry["tally"] is not None:
            numbers = [whole_number("tally", number) for number in entry["tally"]]
            rewind = SavedStep(step)
            rewind.position = Position(*numbers)
        return Outbox(self.sink, _decode_rows(entry["held"], step), [rewind])

    def _unwritten_up_to(self, step: int) -> list[QueuedRow]:
        return [
            queued._replace(previous_step=min(queued.previous_step, step))
            for queued in self.unwritten()
            if queued.step <= step
        ]

    def discard(self) -> None:
        """Empty an outbox that was replaced, so that a flush under way sends no row twice."""
        self._queue.clear()
        self._rewinds.clear()

    # Its entry in a Logger's state.

    def sink_name(self) -> str:
        """Return what a state calls this sink. Sinks with the same name go by their order."""
        if isinstance(self.sink, FileSink):
            return f"{type(self.sink).__name__} {self.sink._path.name}"
        if isinstance(self.sink, Console):
            return "Console"
        return "other"

    def save(self, last_row_step: int) -> dict[str, Any]:
        """Return what the sink has, and what it has yet to take, in JSON types.

        The format fixes the keys: "tally" is the log's position, and "held" the unwritten rows.
        """
        unwritten = self.unwritten()
        last_written_step = unwritten[0].previous_step if unwritten else last_row_step
        position = self._position_to_save()
        return {
            "sink": self.sink_name(),
            "step": int(min([last_written_step, *self._rewinds])),
            "tally": None if position is None else list(position),
            "held": [[queued.step, self._encode_row(queued.row)] for queued in unwritten],
        }

    def _position_to_save(self) -> Position | None:
        if self._rewinds:  # The log still has rows that are to go.
            return position_of(self._rewinds[-1])
        try:
            return self._end_of_log()
        except _RECOVERABLE:
            return None

    def _encode_row(self, row: Row) -> list[list[object]]:
        """Return pairs, since a JSON writer may sort a dict. What JSON cannot hold is left out."""
        takes_paths_as_text = isinstance(self.sink, FileSink | Console)
        pairs: list[list[object]] = []
        for name, value in row.items():
            if takes_paths_as_text and isinstance(value, os.PathLike):
                value = os.fsdecode(value)
            with contextlib.suppress(TypeError, RecursionError):
                pairs.append([name, states.encode(value)])
        return pairs


def _decode_rows(saved_rows: Iterable[Any], previous_step: int) -> list[QueuedRow]:
    rows = []
    for saved_step, pairs in saved_rows:
        row = plain_row({name: states.decode(value) for name, value in pairs})
        step = whole_number("step", saved_step, minimum=0)
        rows.append(QueuedRow(row, step, previous_step))
        previous_step = max(previous_step, step)
    return rows


def load_outboxes(
    outboxes: Sequence[Outbox], entries: Iterable[Mapping[str, Any]], last_row_step: int
) -> tuple[list[Outbox], list[str]]:
    """Return outboxes that go back to a state, and the names of the sinks that are missing.

    A sink is missing if the state has unwritten rows for it, and no outbox has its name.
    """
    unused = list(entries)
    loaded = []
    for outbox in outboxes:
        matches = [entry for entry in unused if entry["sink"] == outbox.sink_name()]
        if matches:
            unused.remove(matches[0])
            loaded.append(outbox.loaded(matches[0]))
        else:
            loaded.append(outbox.loaded_without_entry(last_row_step))
    return loaded, [entry["sink"] for entry in unused if entry["held"]]
