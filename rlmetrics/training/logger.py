"""Reduce metrics into rows, and hand the rows to sinks."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, SupportsInt

from rlmetrics._base.checks import as_list, check_callable, describe, whole_number
from rlmetrics._engine import states
from rlmetrics._engine.lock import Lock, watch_forks
from rlmetrics.comm.protocol import refuse_under_launcher
from rlmetrics.metrics import Metrics
from rlmetrics.sinks._files import TextSink, check_row_size
from rlmetrics.sinks._rows import Row, Sink, copy_row, plain_row
from rlmetrics.training._outbox import NO_ROW, ROW_LIMIT, Outbox, QueuedRow
from rlmetrics.trees import Tree, children


class _Progress(NamedTuple):
    """How far a Logger has come. It is one value, so that Ctrl-C leaves the old one or the new."""

    started: float  # The clock when the run began, if there had been no downtime.
    since: float  # The clock at the last log.
    logged_step: int | None  # The step of the last log, or the start.
    iteration: int = 0
    last_row_step: int = NO_ROW  # The greatest step that was logged or written.
    owns_logs: bool = False  # Whether it has logged, rewound or loaded a state.
    newest: QueuedRow | None = None  # A row that may not be in every outbox yet.

    def with_row(self, row: Row, step: int) -> _Progress:
        last_row_step = max(self.last_row_step, step)
        return self._replace(last_row_step=last_row_step, newest=QueuedRow(row, step))


class _Report(NamedTuple):
    """What each rank sends with its values in `log`."""

    step: int
    elapsed: float
    interval: float
    peak_memory: dict[str, int]
    history: tuple[int, int | None]  # The iteration and the logged step, which must be the same.
    other_runs: list[tuple[int, str]]  # The greatest step that each sink had, and its name.
    full: OSError | None  # Why a sink has no room for the row.
    writes_lines: bool  # Whether a sink limits the size of a row.


class Logger:
    """Turns what a `Metrics` gets between two logs into one flat row, for the sinks on rank 0.

    A sink that raises `OSError` gets a warning, and its rows again with the next, until 1,000 wait.
    Any other error is raised once the other sinks have the row. Leaving a `with` block calls
    `close`. It is safe to use from several threads, but not from a signal handler.

    Args:
        metrics: What to reduce. Its communicator and its clock are the logger's too. Under a
            launcher of several processes it must have a communicator, if only `LocalComm()`.
        sinks: Callables `sink(row, step)`, which may also have `close()` and `rewind(step)`.
        start: The step at which the run begins, for the first row's `time/steps_per_second`.
            With None, that is NaN.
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
        start: SupportsInt | None = None,
        derive: Callable[[dict[str, Any]], Tree | None] | None = None,
    ) -> None:
        if not isinstance(metrics, Metrics):
            raise TypeError(f"metrics must be a Metrics, got {describe(metrics)}.")
        self._metrics = metrics
        self._sinks = as_list("sinks", sinks)
        for index, sink in enumerate(self._sinks):
            check_callable(f"sinks[{index}]", sink)
            if isinstance(sink, type):
                raise TypeError(f"sinks[{index}] is a class. Write {sink.__name__}(...).")
        if derive is not None:
            check_callable("derive", derive)
        self._derive = derive
        self._closed = False
        if start is not None:
            start = whole_number("start", start, minimum=0)
        if not metrics._has_comm:
            refuse_under_launcher("Logger's Metrics")
        now = float(metrics._clock())
        self._set_up(_Progress(started=now, since=now, logged_step=start))

    def _set_up(self, progress: _Progress) -> None:
        self._progress = progress
        self._outboxes = [Outbox(sink, progress.last_row_step) for sink in self._sinks]
        self._lock = Lock("Logger")
        self._flushing: Outbox | None = None  # The one whose sink is being called.
        watch_forks(self)

    def _after_fork(self) -> None:
        """Become a copy, which leaves the waiting rows and rewinds to the parent."""
        self._set_up(self._progress._replace(owns_logs=False, newest=None))

    def log(self, step: SupportsInt) -> dict[str, Any]:
        """Reduce the values since the last `log` to a row, and write it. Collective: one allgather.

        If it is refused, or the reduction or `derive` raises, the values stay in the `Metrics`.

        Args:
            step: This rank's step, from 0. The row is written at the largest step of any rank.

        Returns:
            The same flat row on every rank. Beside the results, it has `iteration`, `time/elapsed`,
            `time/interval`, `time/steps_per_second`, `memory/*_peak_bytes` where the platform tells
            them, and `nans/<name>` where NaN were skipped. A metric of the same name wins.

        Raises:
            ValueError: If this is the first `log`, with no state loaded and no `rewind`, and a
                built-in sink's file has a greater step from another run.
            OSError: If 1,000 rows wait for a sink that still fails.

        >>> metrics = Metrics()
        >>> logger = Logger(metrics, [])
        >>> metrics.add({"policy": {"loss": [1, float("nan"), 3]}})
        >>> row = logger.log(100)
        >>> row["policy/loss"], row["nans/policy/loss"], row["iteration"]
        (2.0, 1, 0)
        """
        with self._checked_lock():
            row = self._reduce(step)
            self._flush()
        return copy_row(row)

    def _reduce(self, step: SupportsInt) -> Row:
        """End the interval and make its row the newest, both in one step."""
        self._queue_newest()
        failure = self._make_room()  # It is not raised yet, since the other ranks must hear of it.
        row: Row = {}

        def finish(results: Tree, nans: dict[str, int], reports: list[_Report]) -> _Progress:
            largest = max(report.step for report in reports)
            _check_reports(reports, largest)
            row.update(self._build_row(results, nans, self._own_entries(reports, largest)))
            if reports[0].writes_lines:
                check_row_size(row)
            return self._progress.with_row(row, largest)._replace(
                since=now,
                logged_step=largest,
                iteration=self._progress.iteration + 1,
                owns_logs=True,
            )

        now = self._metrics._clock()
        report = functools.partial(self._report, step, now, failure)
        # No Python code runs in this, so Ctrl-C cannot part it from the end of the interval.
        keep = functools.partial(setattr, self, "_progress")
        self._metrics._reduce("Logger.log", report, finish, keep)
        return row

    def _report(self, step: SupportsInt, now: float, failure: Exception | None) -> _Report:
        """An error in here is raised on every rank, so that none is left waiting."""
        self._check_open()
        # From here an OSError would lose its type and errno, so it travels in the report instead.
        if failure is not None and not isinstance(failure, OSError):
            raise failure
        progress = self._progress
        other_runs = []
        if not progress.owns_logs:
            for outbox in self._active_outboxes():
                with contextlib.suppress(OSError):  # Then the row will wait, as for a full disk.
                    other_runs.append((outbox.step_of_another_run(), outbox.name()))
        return _Report(
            step=whole_number("step", step, minimum=0),
            elapsed=float(now - progress.started),
            interval=float(now - progress.since),
            peak_memory=_peak_memory(),
            history=(progress.iteration, progress.logged_step),
            other_runs=other_runs,
            full=failure,
            writes_lines=self._writes_lines(),
        )

    def _own_entries(self, reports: list[_Report], step: int) -> Row:
        """Return the entries on time and memory, which are the same on every rank."""
        start = self._progress.logged_step
        interval = max(report.interval for report in reports)
        speed = math.nan
        if start is not None and step >= start and interval > 0:
            speed = (step - start) / interval
        entries = {
            "iteration": self._progress.iteration,
            "time/elapsed": max(report.elapsed for report in reports),
            "time/interval": interval,
            "time/steps_per_second": speed,
        }
        for report in reports:
            for name, peak in report.peak_memory.items():
                entries[name] = max(peak, entries.get(name, 0))
        return entries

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

        Raises:
            OSError: If 1,000 rows wait for a sink that still fails. No sink gets this one then.

        >>> Logger(Metrics(), [print]).write({"eval": {"return": 9.5}}, 100)
        {'eval/return': 9.5} 100
        """
        with self._checked_lock():
            self._check_open()
            step = whole_number("step", step, minimum=0)
            flat = plain_row(row)
            if self._writes_lines():
                check_row_size(flat)
            self._queue_newest()
            if failure := self._make_room():
                raise failure
            self._progress = self._progress.with_row(flat, step)
            self._flush()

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
            self._check_open()
            self._queue_newest()
            for outbox in self._active_outboxes():
                outbox.rewind(step)
            last_row_step = min(self._progress.last_row_step, step)
            self._progress = self._progress._replace(last_row_step=last_row_step, owns_logs=True)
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
        with self._checked_lock().not_nested():
            self._queue_newest()
            outboxes = self._outboxes
            if self._closed:
                outboxes = [outbox for outbox in outboxes if outbox.unwritten()]
            self._closed = True
            failures = self._call_each(outboxes, Outbox.close)
        for error in failures.values():
            raise error

    def __enter__(self) -> Logger:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Right after `log`, rank 0's resumes exactly on any number of ranks.

        So it does between two logs, right after every rank has called `sync` on the `Metrics`.

        Returns:
            A dict of JSON types, with the state of the `Metrics`. On rank 0, it also has where each
            log ends, and the rows that a sink has yet to take.

        >>> import json
        >>> logger = Logger(Metrics(), [])
        >>> row = logger.log(100)
        >>> json.loads(json.dumps(logger.state_dict()))["shared"]
        {'iteration': 1, 'logged_step': 100}
        """
        with self._checked_lock():
            self._queue_newest()
            progress = self._progress
            now = self._metrics._clock()
            shared = {"iteration": progress.iteration, "logged_step": progress.logged_step}
            extra = {
                "last_row_step": progress.last_row_step,
                "elapsed": float(now - progress.started),
                "interval": float(now - progress.since),
                "metrics": self._metrics.state_dict(),
            }
            if outboxes := self._active_outboxes():
                extra["sinks"] = [outbox.save() for outbox in outboxes]
        return states.seal("Logger", self._metrics._comm, shared=shared, local=[], extra=extra)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Restore the logger and its `Metrics`. Before the next row, the sinks rewind to match.

        Args:
            state: What `state_dict` returned. Every rank must load one from the same moment.
            strict: If false, load what can be loaded, as `Metrics.load_state_dict` does, and leave
                out unwritten rows of sinks that this logger lacks.

        Raises:
            ValueError: If the state is damaged or not a logger's, or under `strict` if some of it
                would be lost. Nothing has changed then.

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
        extra = state["extra"]
        with self._checked_lock():
            self._queue_newest()
            entries = self._match_sinks(list(extra.get("sinks", ())), strict)
            self._metrics.load_state_dict(extra["metrics"], strict=strict)
            for outbox in self._active_outboxes():
                outbox.load(entries.get(outbox), extra["last_row_step"])
            now = self._metrics._clock()
            self._progress = _Progress(
                started=float(now - extra["elapsed"]),
                since=float(now - extra["interval"]),
                logged_step=state["shared"]["logged_step"],
                iteration=state["shared"]["iteration"],
                last_row_step=extra["last_row_step"],
                owns_logs=True,
            )

    def _match_sinks(self, entries: list[Row], strict: bool) -> dict[Outbox, Row]:
        """Give each outbox the first entry of its name that is left."""
        matched = {}
        for outbox in self._active_outboxes():
            names = [entry["sink"] for entry in entries]
            if outbox.name() in names:
                matched[outbox] = entries.pop(names.index(outbox.name()))
        lacking = [entry["sink"] for entry in entries if entry["held"]]
        if lacking and strict and self._metrics._comm.rank == 0:
            raise ValueError(
                f"The state has unwritten rows for sinks that this Logger lacks: {lacking}. Load "
                "it with the sinks that it was saved with, or give those rows up by strict=False."
            )
        return matched

    def _checked_lock(self) -> Lock:
        """Return the lock, or raise if this call comes from inside another, as by a signal handler.

        Only a sink of the user's own may call back, since a built-in one may be halfway in a write.
        """
        if self._lock.is_held() and self._flushing and self._flushing.file is None:
            return self._lock
        # Another thread that has our lock may be waiting for one that this thread holds.
        # So these calls take no lock, and only raise if this thread holds one.
        self._metrics._outer()
        for outbox in self._outboxes:
            if outbox.file is not None:
                outbox.file._lock.not_nested()
        return self._lock.not_nested()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This Logger is closed. Build a new one to log more.")

    def _active_outboxes(self) -> list[Outbox]:
        """Only rank 0 writes."""
        return self._outboxes if self._metrics._comm.rank == 0 else []

    def _writes_lines(self) -> bool:
        return any(isinstance(sink, TextSink) for sink in self._sinks)

    def _queue_newest(self) -> None:
        """Put the newest row in every outbox. That also finishes a call that was interrupted."""
        if self._progress.newest is not None:
            for outbox in self._active_outboxes():
                outbox.add(self._progress.newest)
            self._progress = self._progress._replace(newest=None)

    def _make_room(self) -> Exception | None:
        """Try each sink for which as many rows wait as may, and return the first error."""
        full = [outbox for outbox in self._outboxes if len(outbox.unwritten()) >= ROW_LIMIT]
        failures = self._call_each(full, Outbox.flush_or_explain)
        return next(iter(failures.values()), None)

    def _flush(self, *, rewind_now: bool = False) -> None:
        """Flush every outbox, and only then report what failed."""
        self._queue_newest()
        flush = functools.partial(Outbox.flush, rewind_now=rewind_now)
        failures = self._call_each(self._outboxes, flush)
        for outbox, error in failures.items():
            if isinstance(error, OSError):
                warnings.warn(
                    f"{outbox.sink!r} failed: {error}. Its rows are kept, and tried with the next.",
                    stacklevel=3,
                )
        for error in failures.values():
            if not isinstance(error, OSError):
                raise error

    def _call_each(
        self, outboxes: list[Outbox], call: Callable[[Outbox], None]
    ) -> dict[Outbox, Exception]:
        """Return the errors. A sink that is calling back gets its rows when it returns."""
        failures = {}
        caller = self._flushing
        for outbox in outboxes:
            if outbox is caller:
                continue
            try:
                self._flushing = outbox
                call(outbox)
            except Exception as error:
                failures[outbox] = error
            finally:
                self._flushing = caller
        return failures

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no waiting rows. Its times travel as seconds ago, for another clock."""
        with self._checked_lock():
            progress = self._seconds_ago(self._progress._asdict())
            rebuilt = dict.fromkeys(["_outboxes", "_lock", "_flushing"])
            return vars(self) | rebuilt | {"_progress": progress}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_up(_Progress(**self._seconds_ago(state["_progress"])))

    def _seconds_ago(self, progress: dict[str, Any]) -> dict[str, Any]:
        """Return the progress of a copy, with its times turned into seconds ago, or back."""
        now = self._metrics._clock()
        times = {name: float(now - progress[name]) for name in ("started", "since")}
        return progress | times | {"owns_logs": False, "newest": None}


def _check_reports(reports: list[_Report], step: int) -> None:
    """Raise, on every rank alike, if no row can be made at `step`."""
    states.check_same_history("Logger", [report.history for report in reports])
    writer = reports[0]
    if writer.full is not None:
        raise writer.full
    for found, name in writer.other_runs:
        if found > step:
            raise ValueError(
                f"The log {name!r} has another run's rows up to step {found}, and this run starts "
                f"at step {step}. Call rewind(-1) to set them aside, load a state to resume that "
                "run, or log to another path."
            )


def _peak_memory() -> dict[str, int]:
    """Return the peaks that this platform reports, under their names in a row."""
    peaks = {}
    resident = _peak_resident_bytes()
    if resident is not None:
        peaks["memory/cpu_peak_bytes"] = resident
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized():
        # This reads the allocator's counters, and makes no context on a device that is not in use.
        devices = range(cuda.device_count())
        with contextlib.suppress(Exception):  # Another allocator, such as RMM's, keeps none.
            peaks["memory/gpu_peak_bytes"] = sum(map(cuda.max_memory_allocated, devices))
    return peaks


def _peak_resident_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    # Linux's `ru_maxrss` survives exec, so it may be the peak of whatever launched this program.
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        if match := re.search(rb"VmHWM:\s*([0-9]+) kB", status.read()):
            return int(match[1]) * 1024
    import resource  # Windows has no such module.

    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and the others kB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
