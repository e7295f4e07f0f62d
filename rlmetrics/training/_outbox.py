"""The rows that one sink has yet to take, so that no full disk or Ctrl-C costs a row."""

import collections
import contextlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from rlmetrics._base.checks import whole_number
from rlmetrics._stateful import codec
from rlmetrics._stateful.locks import Lock, NestedCallError
from rlmetrics.sinks._file_sink import FileSink, SavedStep, Tally, UnsafeLogError
from rlmetrics.sinks._rows import Row, Sink, copy_value, plain_row
from rlmetrics.sinks.console import Console

ROW_LIMIT = 1000

_CAN_PASS = (OSError, UnsafeLogError)  # The disk's fault or the file's, and not the row's.


class Letter(NamedTuple):
    """A row on its way to a sink."""

    row: Row
    step: int
    reached: int  # The greatest step of the rows before it.


class Outbox:
    """Hands rows to a sink in order, and keeps those that it cannot take yet.

    After a call that did not return, a built-in file sink is asked whether it has the row. No
    other sink can tell, so it is taken to have it, unless it raised `OSError`.
    """

    def __init__(
        self, sink: Sink, letters: Iterable[Letter] = (), rewinds: Iterable[int] = ()
    ) -> None:
        self.sink = sink
        self.lost = 0
        self._letters = collections.deque(letters)
        self._rewinds = list(rewinds)  # To be made before the next row.
        # The letter that was last handed over, and how many rows the file had before that.
        self._sent: tuple[Letter, int | None] | None = None
        self._busy = Lock("Logger")

    def post(self, letter: Letter) -> None:
        """Queue a row. Doing so again before a flush changes nothing."""
        if not (self._letters and self._letters[-1] is letter):
            self._letters.append(letter)

    def held(self) -> list[Letter]:
        letters = list(self._letters)
        with contextlib.suppress(*_CAN_PASS):
            return letters[self._has_taken_first() :]
        return letters

    def _has_taken_first(self) -> bool:
        if not (self._sent and self._letters and self._sent[0] is self._letters[0]):
            return False
        before, tally = self._sent[1], self._tally()
        return before is None or tally is None or tally.rows > before

    def _tally(self) -> Tally | None:
        return self.sink._tally() if isinstance(self.sink, FileSink) else None

    def flush(self, *, rewind_now: bool = False) -> None:
        """Deliver the waiting rows, unless this is a call from inside a flush, which will."""
        if self._busy._is_owned():
            return
        with self._busy:
            try:
                if self._has_taken_first():
                    self._letters.popleft()
                while self._rewinds and (self._letters or rewind_now):
                    if hasattr(self.sink, "rewind"):
                        self.sink.rewind(self._rewinds[0])
                    del self._rewinds[:1]
                while self._letters:
                    self._send(self._letters[0])
                    if self._letters:  # The sink may have had this outbox retired.
                        self._letters.popleft()
            finally:
                while len(self._letters) > ROW_LIMIT:
                    self._letters.popleft()
                    self.lost += 1

    def _send(self, letter: Letter, *, first_try: bool = True) -> None:
        row, tally = {name: copy_value(value) for name, value in letter.row.items()}, self._tally()
        self._sent = letter, tally.rows if tally else None
        try:
            self.sink(row, letter.step)
        except _CAN_PASS:
            if self._tally() == tally:
                self._sent = None
            raise
        except Exception as error:
            # Only another try can tell a signal handler's error from one that the row causes. A
            # subclass would see that try, so it gets one only for a handler's refused call.
            retry = type(self.sink).__call__ is FileSink.__call__ or type(error) is NestedCallError
            if first_try and retry and tally is not None and self._tally() == tally:
                with contextlib.suppress(Exception):
                    self._send(letter, first_try=False)
            else:
                self._sent = letter, None
            raise

    def retire(self) -> None:
        """Empty an outbox that was replaced, so that a flush under way sends no row twice."""
        self._letters.clear()
        self._rewinds.clear()

    def _check_idle(self) -> None:
        """Refuse a signal handler that would close or replace this outbox in mid-row."""
        if isinstance(self.sink, FileSink):
            self._busy.unheld()

    def close(self) -> None:
        """Try the waiting rows once more, and close the sink whatever comes of that."""
        self._check_idle()
        try:
            self.flush()
        except OSError as error:
            message = f"{self.sink!r} still has {len(self._letters)} unwritten rows: {error}"
            raise (OSError(error.errno, message) if error.errno else OSError(message)) from error
        finally:
            if hasattr(self.sink, "close"):
                self.sink.close()

    def rewound(self, step: int, *, anew: bool = False) -> "Outbox":
        """An outbox without the rows after `step`. `anew` cancels the rewinds not yet made."""
        self._check_idle()
        held = [old._replace(reached=min(old.reached, step)) for old in self.held()]
        waiting = [] if anew else self._rewinds
        exact = [old for old in waiting if isinstance(old, SavedStep)]
        plain = min([step, *(old for old in waiting if not isinstance(old, SavedStep))])
        return Outbox(self.sink, (old for old in held if old.step <= step), [*exact, plain])

    def address(self) -> str:
        """What names this sink in a state. Those with the same address go by their order."""
        if isinstance(self.sink, FileSink):
            return f"{type(self.sink).__name__} {self.sink._path.name}"
        return "Console" if isinstance(self.sink, Console) else "other"

    def save(self, last_row_step: int) -> dict[str, Any]:
        """What the sink has, and what it has yet to take, in JSON types."""
        held, tally = self.held(), None
        if self._rewinds:  # The file still has rows that are to go.
            tally = getattr(self._rewinds[-1], "tally", None)
        else:
            with contextlib.suppress(*_CAN_PASS):
                tally = self._tally()
        return {
            "sink": self.address(),
            "step": min([held[0].reached if held else last_row_step, *map(int, self._rewinds)]),
            "tally": list(tally) if tally else None,
            "held": [[letter.step, self._encode(letter.row)] for letter in held],
        }

    def _encode(self, row: Row) -> list[list[Any]]:
        pairs = []  # Not a dict, whose keys a JSON writer may sort.
        for name, value in row.items():
            if isinstance(value, os.PathLike) and self.address() != "other":
                value = os.fsdecode(value)
            with contextlib.suppress(TypeError, RecursionError):
                pairs.append([name, codec.encode(value)])
        return pairs

    def loaded(self, saved: dict[str, Any]) -> "Outbox":
        """An outbox that takes this one's sink back to what `save` gave."""
        self._check_idle()
        rewind = reached = whole_number("step", saved["step"])
        if saved["tally"] is not None:
            rewind = SavedStep(rewind)
            rewind.tally = Tally(*(whole_number("tally", part) for part in saved["tally"]))
        letters = []
        for step, pairs in saved["held"]:
            row = plain_row({name: codec.decode(value) for name, value in pairs})
            letters.append(Letter(row, whole_number("step", step, minimum=0), reached))
            reached = max(reached, letters[-1].step)
        return Outbox(self.sink, letters, [rewind])
