"""The rows that one sink has yet to take, so that a full disk does not stop training."""

import collections
import copy
from collections.abc import Callable
from typing import Any

Sink = Callable[[dict[str, Any], int], object]

ROW_LIMIT = 1000


class Outbox:
    """Hands rows to a sink in order, and keeps those that it refuses with an `OSError`."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.rows: collections.deque[tuple[dict[str, Any], int]] = collections.deque()
        self.lost = 0
        self._rewind_to: int | None = None

    def rewind_before_next_row(self, step: int) -> None:
        self.rows = collections.deque(entry for entry in self.rows if entry[1] <= step)
        self._rewind_to = step if hasattr(self.sink, "rewind") else None

    def send(self, row: dict[str, Any], step: int) -> None:
        """Queue a row, and try to deliver all that are waiting."""
        self.rows.append((row, step))
        try:
            self.flush()
        finally:
            if len(self.rows) > ROW_LIMIT:
                self.rows.popleft()
                self.lost += 1

    def flush(self) -> None:
        """Deliver the waiting rows. A row that meets anything but an `OSError` is not retried."""
        while self.rows:
            row, step = self.rows[0]
            try:
                if self._rewind_to is not None:
                    self.sink.rewind(self._rewind_to)  # type: ignore[attr-defined]
                    self._rewind_to = None
                self.sink({name: copy.copy(value) for name, value in row.items()}, step)
            except OSError:
                raise
            except Exception:
                self.rows.popleft()
                raise
            self.rows.popleft()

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
