"""Reduce metrics into rows, and hand the rows to sinks."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, SupportsInt

from rlmetrics._base.checks import as_list, check_callable, describe, whole_number
from rlmetrics._stateful import envelope
from rlmetrics._stateful.feed import Box
from rlmetrics._stateful.locks import Lock
from rlmetrics.metrics import Metrics
from rlmetrics.sinks._file_sink import FileSink
from rlmetrics.sinks._rows import Row, Sink, plain_row
from rlmetrics.training._outbox import ROW_LIMIT, Letter, Outbox
from rlmetrics.training._process import peak_memory, warn_if_one_of_several
from rlmetrics.trees import Tree, children

_NO_ROW = -1


class _Progress(NamedTuple):
    """All that a row changes, so that it changes in one step."""

    started: float
    since: float  # When this interval began.
    logged_step: int  # Where it began.
    iteration: int = 0
    last_row_step: int = _NO_ROW  # The greatest step logged or written.
    newest: Letter | None = None  # A row that may not be in every outbox yet.

    def with_row(self, row: Row, step: int) -> "_Progress":
        letter = Letter(row, step, self.last_row_step)
        return self._replace(newest=letter, last_row_step=max(self.last_row_step, step))

    def on_other_clock(self, now: float) -> "_Progress":
        """Turn times into ages, or ages back into times."""
        return self._replace(started=float(now - self.started), since=float(now - self.since))


class Logger:
    """Turns each interval of `metrics` into one flat row, which rank 0 hands to the `sinks`.

    A sink is any callable `sink(row, step)`, with optional `close()` and `rewind(step)`. One that
    raises `OSError` gets a warning and its rows again with the next; up to 1,000 rows are kept.
    The first interval begins at step `start`. `derive(row)` returns more entries for a row.

    >>> metrics = Metrics()
    >>> def show(row, step):
    ...     print(step, row["loss"], row["root"])
    >>> with Logger(metrics, [show], derive=lambda row: {"root": row["loss"] ** 0.5}) as logger:
    ...     metrics.add({"loss": [3, 5]})
    ...     row = logger.log(100)
    100 4.0 2.0
    """

    def __init__(
        self,
        metrics: Metrics,
        sinks: Iterable[Sink],
        *,
        start: SupportsInt = 0,
        derive: Callable[[dict[str, Any]], Tree | None] | None = None,
    ) -> None:
        if not isinstance(metrics, Metrics):
            raise TypeError(f"metrics must be a Metrics, got {describe(metrics)}.")
        sinks = as_list("sinks", sinks)
        for index, sink in enumerate(sinks):
            check_callable(f"sinks[{index}]", sink)
            if isinstance(sink, type):
                raise TypeError(f"sinks[{index}] is a class. Write {sink.__name__}(...).")
        if derive is not None:
            check_callable("derive", derive)
        self._metrics, self._sinks, self._derive = metrics, sinks, derive
        self._closed = False
        self._begin(_Progress(0.0, 0.0, whole_number("start", start, minimum=0)))
        if not self._feed.has_comm:
            warn_if_one_of_several("Metrics")

    def _begin(self, ages: _Progress) -> None:
        self._feed = self._metrics._feed()
        self._progress = Box(ages.on_other_clock(self._feed.clock()))
        self._outboxes = [Outbox(sink) for sink in self._sinks]
        self._pid = os.getpid()
        self._lock = Lock("Logger")  # Keeps other threads out, but lets a sink call back.
        self._changing = Lock("Logger")  # Refuses a signal handler while a change is half made.

    def _turn(self) -> Lock:
        """The lock, unless this thread is inside a call that its holder may be waiting for."""
        if not self._lock._is_owned():
            self._feed.check_unheld()
            for sink in self._sinks:
                if isinstance(sink, FileSink):
                    sink._lock.unheld()
        return self._lock

    def log(self, step: SupportsInt) -> dict[str, Any]:
        """Reduce, and return the same flat row on every rank. Collective: one allgather.

        The row is written at the largest step of any rank.
        """

        def note() -> tuple[Any, ...]:
            self._check_open()
            ages, history = before.on_other_clock(now), (before.iteration, before.logged_step)
            own_step = whole_number("step", step, minimum=0)
            return own_step, ages.started, ages.since, peak_memory(), history

        def finish(results: dict[Any, Any], nans: dict[str, int], notes: list[Any]) -> _Progress:
            row.update(self._build_row(results, nans, notes))
            largest = max(note[0] for note in notes)
            after = before._replace(since=now, logged_step=largest, iteration=before.iteration + 1)
            return after.with_row(row, largest)

        row: Row = {}
        with self._turn():
            with self._changing.unheld():
                before, now = self._settle(), self._feed.clock()
                self._feed.reduce("Logger.log", note, finish, self._progress)
                self._settle()
            self._flush()
        return plain_row(row)

    def _build_row(self, results: dict[Any, Any], nans: dict[str, int], notes: list[Any]) -> Row:
        steps, elapsed, intervals, peaks, histories = zip(*notes)
        envelope.check_same_history("Logger", histories)
        progress = self._progress.value
        taken, interval = max(steps) - progress.logged_step, max(intervals)
        extras = {
            "iteration": progress.iteration,
            "time/elapsed": max(elapsed),
            "time/interval": interval,
            "time/steps_per_second": taken / interval if interval > 0 <= taken else math.nan,
        }
        for rank_peaks in peaks:
            extras |= {name: max(peak, extras.get(name, 0)) for name, peak in rank_peaks.items()}
        extras |= {f"nans/{name}": count for name, count in nans.items()}
        row = plain_row(results)
        row |= {name: value for name, value in extras.items() if name not in row}
        more = None if self._derive is None else self._derive(plain_row(row))
        if more is None:
            return row
        if children(more) is None:
            raise TypeError(f"derive must return a dict or None, got {describe(more)}.")
        return plain_row(row | plain_row(more))

    def write(self, row: Tree, step: SupportsInt) -> None:
        """Hand a finished row to the sinks on rank 0, and leave the interval as it is."""
        with self._turn():
            with self._changing.unheld():
                self._check_open()
                step = whole_number("step", step, minimum=0)
                self._progress.value = self._settle().with_row(plain_row(row), step)
                self._settle()
            self._flush()

    def rewind(self, step: SupportsInt) -> None:
        """Have the sinks on rank 0 set the rows after `step` aside now. -1 starts them over."""
        step = whole_number("step", step)
        with self._turn():
            with self._changing.unheld():
                self._check_open()
                before = self._settle()
                after = before._replace(last_row_step=min(before.last_row_step, step))
                self._replace(after, [outbox.rewound(step) for outbox in self._own_outboxes()])
            self._flush(rewind_now=True)

    def _settle(self) -> _Progress:
        """Put the newest row in every outbox. If this is interrupted, the next call finishes it."""
        progress = self._progress.value
        settled = progress._replace(newest=None)
        if self._pid != os.getpid():  # A fork is a copy. The parent will write what is waiting.
            outboxes = [Outbox(sink) for sink in self._sinks]
            self._progress.value, self._outboxes[:], self._pid = settled, outboxes, os.getpid()
        elif progress.newest:
            for outbox in self._own_outboxes():
                outbox.post(progress.newest)
            self._progress.value = settled
        return settled

    def _replace(self, progress: _Progress, outboxes: list[Outbox]) -> None:
        """Change the list in place, since a sink may call this while `_flush` loops over it."""
        retired = [old for old, new in zip(self._outboxes, outboxes) if old is not new]
        self._progress.value, self._outboxes[: len(outboxes)] = progress, outboxes
        for outbox in retired:
            outbox.retire()

    def _own_outboxes(self) -> list[Outbox]:
        return self._outboxes if self._feed.comm.rank == 0 else []

    def _flush(self, *, rewind_now: bool = False) -> None:
        problems, errors = [], []
        for outbox in self._own_outboxes():
            try:
                outbox.flush(rewind_now=rewind_now)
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
        """Close all sinks, and log nothing more. Raises `OSError` if one has unwritten rows."""
        errors = []
        with self._turn():
            with self._changing.unheld():
                self._settle()
                # After a failure the rows are still here, so a second call tries them again.
                outboxes = [box for box in self._outboxes if not self._closed or box.held()]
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
        """Return the state, with that of the `Metrics` and any unwritten rows, in JSON types."""
        with self._turn(), self._changing.unheld():
            ages = self._settle().on_other_clock(self._feed.clock())
            shared = {"iteration": ages.iteration, "logged_step": ages.logged_step}
            extra: dict[str, Any] = {
                "last_row_step": ages.last_row_step,
                "elapsed": ages.started,
                "interval": ages.since,
                "metrics": self._metrics.state_dict(),
            }
            if outboxes := self._own_outboxes():
                extra["sinks"] = [outbox.save(ages.last_row_step) for outbox in outboxes]
        return envelope.seal("Logger", self._feed.comm, shared=shared, local=[], extra=extra)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state. Before the next row, the sinks rewind to where it was saved."""
        envelope.check("Logger", state)
        shared, extra = state["shared"], state["extra"]
        with self._turn(), self._changing.unheld():
            self._settle()
            try:
                counts = shared["logged_step"], shared["iteration"], extra["last_row_step"]
                logged_step, iteration, last = (whole_number("a count", n) for n in counts)
                ages = _Progress(extra["elapsed"], extra["interval"], logged_step, iteration, last)
                progress, metrics = ages.on_other_clock(self._feed.clock()), {**extra["metrics"]}
                outboxes, strays = self._match(list(extra.get("sinks", ())), last)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise ValueError(f"This state is damaged: {error!r}.") from error
            if strays:
                warnings.warn(
                    f"The state has unwritten rows for sinks that this Logger lacks: {strays}. "
                    "To keep those rows, load it with the sinks that it was saved with.",
                    stacklevel=2,
                )

            def load() -> None:
                self._metrics.load_state_dict(metrics)
                self._replace(progress, outboxes)

            try:
                load()
            except BaseException:
                # After Ctrl-C, the Metrics may be loaded already. A bad state only fails again.
                with contextlib.suppress(Exception):
                    load()
                raise

    def _match(self, saved: list[Any], last_row_step: int) -> tuple[list[Outbox], list[str]]:
        """Outboxes that go back to a state, and the addresses whose rows no sink here takes."""
        outboxes = []
        for outbox in self._own_outboxes():
            entry = next((entry for entry in saved if entry["sink"] == outbox.address()), None)
            if entry is None:
                outboxes.append(outbox.rewound(last_row_step, anew=True))
            else:
                saved.remove(entry)
                outboxes.append(outbox.loaded(entry))
        is_writer = self._feed.comm.rank == 0
        return outboxes, [entry["sink"] for entry in saved if is_writer and entry["held"]]

    def __getstate__(self) -> dict[str, Any]:
        with self._turn(), self._changing.unheld():
            ages = self._settle().on_other_clock(self._feed.clock())
            own = ("_feed", "_outboxes", "_pid", "_lock", "_changing")
            kept = {name: value for name, value in vars(self).items() if name not in own}
        return kept | {"_progress": ages._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin(_Progress(**state["_progress"]))
