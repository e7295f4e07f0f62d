"""Reduce metrics into rows, and hand the rows to sinks."""

import math
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from rlmetrics._base import states
from rlmetrics._base.checks import as_list, check_callable, describe, whole_number
from rlmetrics._ledger.feed import Box
from rlmetrics.metrics import Metrics
from rlmetrics.sinks._rows import plain_row
from rlmetrics.training._outbox import ROW_LIMIT, Outbox, Sink
from rlmetrics.training._process import peak_memory, warn_if_one_of_several

_NO_ROW = -1


class Logger:
    """Turns each interval of `metrics` into one flat row, which rank 0 hands to the `sinks`.

    A sink is any callable `sink(row, step)`, with optional `close()` and `rewind(step)`. One that
    raises `OSError` gets a warning and its rows again with the next; up to 1,000 rows are kept.

    >>> metrics = Metrics()
    >>> with Logger(metrics, [lambda row, step: print(step, row["loss"])]) as logger:
    ...     metrics.add({"loss": 0.5})
    ...     row = logger.log(100)
    100 0.5
    """

    def __init__(self, metrics: Metrics, sinks: Iterable[Sink]) -> None:
        if not isinstance(metrics, Metrics):
            raise TypeError(f"metrics must be a Metrics, got {describe(metrics)}.")
        sinks = as_list("sinks", sinks)
        for index, sink in enumerate(sinks):
            check_callable(f"sinks[{index}]", sink)
            if isinstance(sink, type):
                raise TypeError(f"sinks[{index}] is a class. Write {sink.__name__}(...).")
        self._metrics, self._feed = metrics, metrics._feed()
        if not self._feed.has_comm:
            warn_if_one_of_several("Metrics")
        self._comm, self._clock = self._feed.comm, self._feed.clock
        self._outboxes = [Outbox(sink) for sink in sinks]
        self._lock = threading.RLock()
        self._closed = False
        self._iteration = 0
        self._logged_step = 0  # Where this interval began.
        self._last_row_step = _NO_ROW  # The greatest step logged or written.
        self._started = self._since = self._clock()

    def log(self, step: float) -> dict[str, Any]:
        """Reduce, and return the same flat row on every rank. Collective: one allgather.

        The row is written at the largest step of any rank.
        """

        def note() -> tuple[Any, ...]:
            self._check_open()
            times = float(now - self._started), float(now - self._since)
            history = self._iteration, self._logged_step
            return whole_number("step", step, minimum=0), *times, peak_memory(), history

        with self._lock:
            now = self._clock()
            box = Box[tuple[dict[str, Any], int]](({}, 0))
            self._feed.reduce("Logger.log", note, self._build_row, box)
            row, largest = box.value
            self._iteration, self._logged_step, self._since = self._iteration + 1, largest, now
            self._deliver(row, largest)
        return plain_row(row)

    def _build_row(
        self, results: dict[Any, Any], nans: dict[str, int], notes: list[Any]
    ) -> tuple[dict[str, Any], int]:
        steps, elapsed, intervals, peaks, histories = zip(*notes)
        states.check_same_history("Logger", histories)
        taken, interval = max(steps) - self._logged_step, max(intervals)
        extras = {
            "iteration": self._iteration,
            "time/elapsed": max(elapsed),
            "time/interval": interval,
            "time/steps_per_second": taken / interval if interval > 0 <= taken else math.nan,
        }
        for rank_peaks in peaks:
            extras |= {name: max(peak, extras.get(name, 0)) for name, peak in rank_peaks.items()}
        extras |= {f"nans/{name}": count for name, count in nans.items()}
        row = plain_row(results)
        return row | {name: value for name, value in extras.items() if name not in row}, max(steps)

    def write(self, row: Any, step: float) -> None:
        """Hand a finished row to the sinks on rank 0, and leave the interval as it is."""
        with self._lock:
            self._check_open()
            self._deliver(plain_row(row), whole_number("step", step, minimum=0))

    def _deliver(self, row: dict[str, Any], step: int) -> None:
        self._last_row_step = max(self._last_row_step, step)
        if self._comm.rank != 0:
            return
        for outbox in self._outboxes:  # All first, so that an interrupt leaves no sink a row short.
            outbox.rows.append((row, step))
        problems, errors = [], []
        for outbox in self._outboxes:
            try:
                outbox.flush()
            except OSError as error:
                lost = f", and the oldest {outbox.lost} are lost" if outbox.lost else ""
                problems.append(
                    f"{outbox.sink!r} failed: {error}. Up to {ROW_LIMIT} of its rows are kept, and "
                    f"tried again with the next{lost}."
                )
            except Exception as error:
                errors.append(error)
        for problem in problems:
            warnings.warn(problem, stacklevel=3)
        if errors:
            raise errors[0]

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This Logger is closed. Build a new one to log more.")

    def close(self) -> None:
        """Close all sinks. Raises `OSError` if one still has rows that it could not write."""
        errors = []
        with self._lock:
            # After a failure the rows are still here, so a second call tries them again.
            outboxes = [outbox for outbox in self._outboxes if outbox.rows or not self._closed]
            self._closed = True
            for outbox in outboxes:
                try:
                    outbox.close()
                except Exception as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def __enter__(self) -> "Logger":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with that of the `Metrics`, in JSON types only."""
        with self._lock:
            now = self._clock()
            shared = {"iteration": self._iteration, "logged_step": self._logged_step}
            extra = {
                "last_row_step": self._last_row_step,
                "elapsed": float(now - self._started),
                "interval": float(now - self._since),
                "metrics": self._metrics.state_dict(),
            }
        return states.seal("Logger", self._comm, shared=shared, local=[], extra=extra)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state. Before the next row, the sinks rewind to where it was saved."""
        states.check("Logger", state)
        shared, extra = state["shared"], state["extra"]
        with self._lock:
            self._metrics.load_state_dict(extra["metrics"])
            now = self._clock()
            self._started, self._since = now - extra["elapsed"], now - extra["interval"]
            self._iteration, self._logged_step = shared["iteration"], shared["logged_step"]
            self._last_row_step = extra["last_row_step"]
            for outbox in self._outboxes:
                outbox.rewind_before_next_row(self._last_row_step)
