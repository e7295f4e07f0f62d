"""The rows that one sink has yet to take, so that a full disk does not stop training."""

import collections
import copy
from collections.abc import Callable
from typing import Any

from rlmetrics.sinks._rows import UnsafeLogError

Sink = Callable[[dict[str, Any], int], object]

ROW_LIMIT = 1000


class Outbox:
    """Hands rows to a sink in order, and keeps those that the disk or the file cannot take yet."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.rows: collections.deque[tuple[dict[str, Any], int]] = collections.deque()
        self.lost = 0
        self._rewind_to: int | None = None

    def rewind_before_next_row(self, step: int) -> None:
        self.rows = collections.deque(entry for entry in self.rows if entry[1] <= step)
        self._rewind_to = step if hasattr(self.sink, "rewind") else None

    def flush(self) -> None:
        """Deliver the waiting rows. One stays only if the fault is the disk's or the file's."""
        while self.rows:
            row, step = self.rows.popleft()
            try:
                if self._rewind_to is not None:
                    self.sink.rewind(self._rewind_to)  # type: ignore[attr-defined]
                    self._rewind_to = None
                self.sink({name: copy.copy(value) for name, value in row.items()}, step)
            except (OSError, UnsafeLogError):
                if len(self.rows) < ROW_LIMIT:
                    self.rows.appendleft((row, step))
                else:
                    self.lost += 1
                raise

    def close(self) -> None:
        """Try the waiting rows once more, and close the sink whatever comes of that."""
        try:
            self.flush()
        except OSError as error:
            message = f"{self.sink!r} still has {len(self.rows)} unwritten rows: {error}"
            raise (OSError(error.errno, message) if error.errno else OSError(message)) from error
        finally:
            if hasattr(self.sink, "close"):
                self.sink.close()
