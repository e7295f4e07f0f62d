"""Reduce metrics into rows, and hand the rows to sinks."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsInt

from rlmetrics._base.checks import as_list, check_callable, describe, whole_number
from rlmetrics._engine import states
from rlmetrics._engine.lock import Lock, watch_forks
from rlmetrics.metrics import Metrics
from rlmetrics.sinks._file_sink import FileSink
from rlmetrics.sinks._rows import Row, Sink, copy_row, plain_row
from rlmetrics.training._lost_arrays import warn_of_lost_arrays
from rlmetrics.training._outbox import ROW_LIMIT, Outbox, QueuedRow, load_outboxes
from rlmetrics.training._process import peak_memory, warn_if_one_of_several
from rlmetrics.training._progress import Progress, RankReport, progress_entries
from rlmetrics.trees import Tree, children

_NOT_PICKLED = ("_state_box", "_lock", "_changing")


class _State(NamedTuple):
    """All that a call replaces. It is one value, so that Ctrl-C leaves the old one or the new."""

    progress: Progress
    outboxes: Sequence[Outbox]  # One for each sink.
    newest: QueuedRow | None = None  # A row that may not be in every outbox yet.

    def with_row(self, progress: Progress, row: Row, step: int) -> _State:
        """Return the state at `progress`, with one more row."""
        newest = QueuedRow(row, step, progress.last_row_step)
        last_row_step = max(progress.last_row_step, step)
        return _State(progress._replace(last_row_step=last_row_step), self.outboxes, newest)


class Logger:
    """Turns what a `Metrics` gets between two logs into one flat row, for the sinks on rank 0.

    A sink that raises `OSError` gets a warning, and its rows again with the next; up to 1,000 are
    kept. Any other error is raised once the other sinks have the row. Leaving a `with` block calls
    `close`. It is safe to use from several threads, but not from a signal handler.

    Args:
        metrics: What to reduce. Its communicator and its clock are the logger's too.
        sinks: Callables `sink(row, step)`, which may also have `close()` and `rewind(step)`. If the
            only files are CSVs, an array that they leave out gives one warning for its name.
        start: The step at which the run begins, for the first row's `time/steps_per_second`.
        derive: Gets a copy of each row of `log`, on every rank, and returns None or a tree of
            entries to add or replace. Take ratios here, since the row is pooled already.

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
        self._metrics = metrics
        self._sinks = _checked_sinks(sinks)
        if derive is not None:
            check_callable("derive", derive)
        self._derive = derive
        self._closed = False
        self._warned_arrays: set[str] = set()
        start = whole_number("start", start, minimum=0)
        now = float(self._metrics._clock())
        self._set_up(Progress(started=now, since=now, logged_step=start))
        if not self._metrics._has_comm:
            warn_if_one_of_several("Metrics")

    def _set_up(self, progress: Progress) -> None:
        outboxes = [Outbox(sink) for sink in self._sinks]
        self._state_box = collections.deque([_State(progress, outboxes)], maxlen=1)
        self._lock = Lock("Logger")  # Keeps other threads out, but lets a sink call back.
        self._changing = Lock("Logger")  # Refuses a signal handler while a change is half made.
        watch_forks(self)

    def _after_fork(self) -> None:
        """Leave the rows and rewinds that are waiting to the parent."""
        progress = self._state_box[0].progress
        self._state_box[0] = _State(progress, [Outbox(sink) for sink in self._sinks])

    def log(self, step: SupportsInt) -> dict[str, Any]:
        """Reduce the values since the last `log` to a row, and write it. Collective: one allgather.

        If the reduction or `derive` raises, the values stay in the `Metrics`.

        Args:
            step: This rank's step, from 0. The row is written at the largest step of any rank.

        Returns:
            The same flat row on every rank. Beside the results, it has `iteration`, `time/elapsed`,
            `time/interval`, `time/steps_per_second`, `memory/*_peak_bytes` where the platform tells
            them, and `nans/<name>` where NaN were skipped. A metric of the same name wins.

        >>> metrics = Metrics()
        >>> logger = Logger(metrics, [])
        >>> metrics.add({"policy": {"loss": [1, float("nan"), 3]}})
        >>> row = logger.log(100)
        >>> row["policy/loss"], row["nans/policy/loss"], row["iteration"]
        (2.0, 1, 0)
        """
        with self._checked_lock():
            with self._changing.not_nested():
                row = self._reduce(step)
                self._queue_newest()
            self._flush()
            self._warn_of_lost_arrays(row)
        return copy_row(row)

    def _reduce(self, step: SupportsInt) -> Row:
        """End the interval and make its row the newest, both in one step."""
        before = self._queue_newest().progress
        now = self._metrics._clock()
        row: Row = {}

        def report() -> RankReport:
            # An error in here is raised on every rank, so that none is left waiting.
            self._check_open()
            return RankReport(
                step=whole_number("step", step, minimum=0),
                elapsed=before.elapsed(now),
                interval=before.interval(now),
                peak_memory=peak_memory(),
                history=(before.iteration, before.logged_step),
            )

        def finish(results: Tree, nans: dict[str, int], reports: list[RankReport]) -> _State:
            nonlocal row
            row = self._build_row(results, nans, progress_entries(before, reports))
            largest = max(report.step for report in reports)
            after = before._replace(since=now, logged_step=largest, iteration=before.iteration + 1)
            return self._state_box[0].with_row(after, row, largest)

        self._metrics._reduce("Logger.log", report, finish, self._state_box.append)
        return row

    def _build_row(self, results: Tree, nans: dict[str, int], own_entries: Row) -> Row:
        row = plain_row(results)
        for name, value in own_entries.items():
            row.setdefault(name, value)
        for name, count in nans.items():
            row.setdefault(f"nans/{name}", count)
        if self._derive is None:
            return row
        derived = self._derive(copy_row(row))
        if derived is None:
            return row
        if children(derived) is None:
            raise TypeError(f"derive must return a dict or None, got {describe(derived)}.")
        return plain_row(row | plain_row(derived))

    def write(self, row: Tree, step: SupportsInt) -> None:
        """Hand a finished row to the sinks on rank 0. It neither communicates nor reduces.

        Args:
            row: Names and values, nested or flat. Numbers and arrays of any shape are copied, and
                other objects reach your own sinks as they are.
            step: The step that the row belongs to, from 0. It may be an earlier one.

        >>> Logger(Metrics(), [print]).write({"eval": {"return": 9.5}}, 100)
        {'eval/return': 9.5} 100
        """
        with self._checked_lock():
            with self._changing.not_nested():
                self._check_open()
                step = whole_number("step", step, minimum=0)
                flat = plain_row(row)
                before = self._queue_newest()  # Any row that an interrupted call left.
                self._state_box[0] = before.with_row(before.progress, flat, step)
                self._queue_newest()  # This row.
            self._flush()
            self._warn_of_lost_arrays(flat)

    def rewind(self, step: SupportsInt) -> None:
        """Have the sinks on rank 0 set the rows after `step` aside now. It does not communicate.

        Args:
            step: The greatest step that stays. -1 starts the logs over.

        >>> import pathlib, tempfile
        >>> from rlmetrics import CSV
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "log.csv")
        ...     logger = Logger(Metrics(), [CSV(path)])
        ...     logger.write({"loss": 0.5}, 100)
        ...     logger.write({"loss": 0.25}, 200)
        ...     logger.rewind(100)
        ...     path.read_text().split()
        ['step,loss', '100,0.5']
        """
        step = whole_number("step", step)
        with self._checked_lock():
            with self._changing.not_nested():
                self._check_open()
                before = self._queue_newest()
                last_row_step = min(before.progress.last_row_step, step)
                progress = before.progress._replace(last_row_step=last_row_step)
                outboxes = before.outboxes
                if self._is_writer():
                    outboxes = [outbox.rewound(step) for outbox in outboxes]
                self._state_box[0] = _State(progress, outboxes)
                _discard_outboxes(before)
            self._flush(rewind_now=True)

    def close(self) -> None:
        """Write any waiting rows, and close all sinks. It does not call `log` a last time.

        Raises:
            OSError: If a sink still has unwritten rows. They are kept, and another `close` tries
                them again.

        >>> logger = Logger(Metrics(), [])
        >>> logger.close()
        >>> logger.log(100)
        Traceback (most recent call last):
        ValueError: This Logger is closed. Build a new one to log more.
        """
        errors = []
        with self._checked_lock():
            with self._changing.not_nested():
                outboxes = self._queue_newest().outboxes
                if self._closed:
                    outboxes = [outbox for outbox in outboxes if outbox.unwritten()]
                self._closed = True
            for outbox in outboxes:
                try:
                    outbox.close()
                except Exception as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def __enter__(self) -> Logger:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Right after `log`, rank 0's resumes exactly on any number of ranks.

        Returns:
            A dict of JSON types, with the state of the `Metrics`. On rank 0, it also has where each
            log ends, and the rows that a sink has yet to take.

        >>> import json
        >>> logger = Logger(Metrics(), [])
        >>> row = logger.log(100)
        >>> json.loads(json.dumps(logger.state_dict()))["shared"]
        {'iteration': 1, 'logged_step': 100}
        """
        with self._checked_lock(), self._changing.not_nested():
            state = self._queue_newest()
            progress = state.progress
            now = self._metrics._clock()
            shared = {"iteration": progress.iteration, "logged_step": progress.logged_step}
            extra = {
                "last_row_step": progress.last_row_step,
                "elapsed": progress.elapsed(now),
                "interval": progress.interval(now),
                "metrics": self._metrics.state_dict(),
            }
            if state.outboxes and self._is_writer():
                extra["sinks"] = [outbox.save(progress.last_row_step) for outbox in state.outboxes]
        return states.seal("Logger", self._metrics._comm, shared=shared, local=[], extra=extra)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the logger and its `Metrics`. Before the next row, the sinks rewind to match.

        Args:
            state: What `state_dict` returned. Every rank must load one from the same moment.

        Raises:
            ValueError: If the state is damaged, or not a logger's. Nothing has changed then.

        >>> from rlmetrics import Lifetime
        >>> metrics = Metrics({"games": Lifetime()})
        >>> logger = Logger(metrics, [])
        >>> metrics.add({"games": 3})
        >>> row = logger.log(100)
        >>> resumed = Logger(Metrics({"games": Lifetime()}), [])
        >>> resumed.load_state_dict(logger.state_dict())
        >>> row = resumed.log(200)
        >>> row["games"], row["iteration"]
        (3, 1)
        """
        states.check("Logger", state)
        with self._checked_lock(), self._changing.not_nested():
            before = self._queue_newest()
            try:
                metrics_state = {**state["extra"]["metrics"]}
                after, missing_sinks = self._parse_state(state["shared"], state["extra"])
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise ValueError(f"This state is damaged: {error!r}.") from error
            if missing_sinks:
                warnings.warn(
                    "The state has unwritten rows for sinks that this Logger lacks: "
                    f"{missing_sinks}. To keep those rows, load it with the sinks that it was "
                    "saved with.",
                    stacklevel=2,
                )
            self._metrics.load_state_dict(metrics_state)
            self._state_box[0] = after
            _discard_outboxes(before)

    def _parse_state(
        self, shared: Mapping[str, Any], extra: Mapping[str, Any]
    ) -> tuple[_State, list[str]]:
        """Return the state to switch to, and the sinks with unwritten rows that are not here."""
        now = self._metrics._clock()
        progress = Progress(
            started=float(now - extra["elapsed"]),
            since=float(now - extra["interval"]),
            logged_step=whole_number("logged_step", shared["logged_step"]),
            iteration=whole_number("iteration", shared["iteration"]),
            last_row_step=whole_number("last_row_step", extra["last_row_step"]),
        )
        outboxes = self._state_box[0].outboxes
        if not self._is_writer():
            return _State(progress, outboxes), []
        entries = extra.get("sinks", ())
        loaded, missing_sinks = load_outboxes(outboxes, entries, progress.last_row_step)
        return _State(progress, loaded), missing_sinks

    def _checked_lock(self) -> Lock:
        """Return the lock, or raise if waiting for it could deadlock.

        A signal handler may run while this thread is inside the `Metrics` or a sink. Another thread
        that has this lock may be waiting for just that one.
        """
        if not self._lock.is_held():
            self._metrics._outer()
            for sink in self._sinks:
                if isinstance(sink, FileSink):
                    sink._lock.not_nested()  # It raises if this thread is inside the sink.
        return self._lock

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This Logger is closed. Build a new one to log more.")

    def _is_writer(self) -> bool:
        """Tell whether this is rank 0. The outboxes of other ranks stay empty."""
        return self._metrics._comm.rank == 0

    def _queue_newest(self) -> _State:
        """Put the newest row in every outbox, and return the state.

        Every call starts with this, which finishes the work of one that was interrupted.
        """
        state = self._state_box[0]
        if state.newest is not None:
            if self._is_writer():
                for outbox in state.outboxes:
                    outbox.add(state.newest)
            self._state_box[0] = _State(state.progress, state.outboxes)
        return self._state_box[0]

    def _flush(self, *, rewind_now: bool = False) -> None:
        """Flush every outbox, and only then report what failed."""
        if not self._is_writer():
            return
        messages = []
        errors = []
        for index in range(len(self._sinks)):
            # Looked up each time, since a sink may call `rewind`, which replaces the outboxes.
            outbox = self._state_box[0].outboxes[index]
            try:
                outbox.flush(rewind_now=rewind_now)
            except OSError as error:
                messages.append(_failure_message(outbox, error))
            except Exception as error:
                errors.append(error)
        for message in messages:
            warnings.warn(message, stacklevel=3)
        if errors:
            raise errors[0]

    def _warn_of_lost_arrays(self, row: Row) -> None:
        if self._is_writer():
            warn_of_lost_arrays(row, self._sinks, self._warned_arrays)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no waiting rows. Its times travel as seconds ago, for another clock."""
        with self._checked_lock(), self._changing.not_nested():
            progress = self._queue_newest().progress
            now = self._metrics._clock()
            kept = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        seconds_ago = {"started": progress.elapsed(now), "since": progress.interval(now)}
        return kept | {"_progress": progress._asdict() | seconds_ago}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._warned_arrays = set()  # A pickle of an earlier release lacks it.
        vars(self).update(state)
        saved = vars(self).pop("_progress")
        now = self._metrics._clock()
        progress = Progress(
            started=float(now - saved["started"]),
            since=float(now - saved["since"]),
            logged_step=saved["logged_step"],
            iteration=saved["iteration"],
            last_row_step=saved["last_row_step"],
        )
        self._set_up(progress)


def _checked_sinks(sinks: Iterable[Sink]) -> list[Sink]:
    sinks = as_list("sinks", sinks)
    for index, sink in enumerate(sinks):
        check_callable(f"sinks[{index}]", sink)
        if isinstance(sink, type):
            raise TypeError(f"sinks[{index}] is a class. Write {sink.__name__}(...).")
    return sinks


def _discard_outboxes(replaced: _State) -> None:
    for outbox in replaced.outboxes:
        outbox.discard()


def _failure_message(outbox: Outbox, error: OSError) -> str:
    message = (
        f"{outbox.sink!r} failed: {error}. Up to {ROW_LIMIT} of its rows are kept, and tried again "
        "with the next"
    )
    if outbox.lost:
        return f"{message}, and the oldest {outbox.lost} are lost."
    return f"{message}."
