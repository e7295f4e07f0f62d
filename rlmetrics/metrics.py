"""Collect nested metrics from any number of threads and ranks, and pool them."""

import os
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rlmetrics._base import states
from rlmetrics._base.checks import check_callable, describe
from rlmetrics._base.locks import Lock
from rlmetrics._ledger.feed import Box, Feed, Finish
from rlmetrics._ledger.interval import Interval
from rlmetrics._ledger.partial import Partial
from rlmetrics._ledger.pooling import check_same_reducers, pool
from rlmetrics._ledger.rules import Rules
from rlmetrics._ledger.saving import label_of, load_table, save_table
from rlmetrics._ledger.table import Table
from rlmetrics._ledger.timer import Timer
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.reducers.base import Reducer
from rlmetrics.trees import plain_key

T = TypeVar("T")


class Metrics:
    """Records nested dicts of values, and reduces them as if all were in one process.

    `rules` map patterns to reducers, and the first match wins. Safe to use from several threads.

    >>> metrics = Metrics()
    >>> metrics.add({"loss": [1, 1, 1], "q": {"max": 2}})
    >>> metrics.add({"loss": 5, "q": {"max": 7}})
    >>> metrics.reduce()
    {'loss': 2.0, 'q': {'max': 7}}
    """

    def __init__(
        self,
        rules: Mapping[str, Reducer] | None = None,
        *,
        comm: Communicator | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        check_callable("clock", clock)
        self._rules = Rules(rules)
        self._comm = resolve(comm)
        self._has_comm = comm is not None
        self._clock = clock
        self._identity = int.from_bytes(os.urandom(7), "little")
        # `add` takes the inner lock only, so it goes on while `reduce` waits for other ranks.
        self._outer_lock, self._lock = Lock("Metrics"), Lock("Metrics")
        self.reset()

    def reset(self) -> None:
        """Forget everything. If a key stands across intervals, every rank must reset."""
        with self._outer_lock.unheld(), self._lock.unheld():
            self._standing = Table(self._rules)
            self._skipped_nans: dict[str, int] = {}
            self._rounds = 0
            self._loaded: str | None = None  # The digest of a state loaded since the last reduce.
            self._begin_interval(self._clock())

    def _begin_interval(self, now: float) -> None:
        self._interval = Interval(self._rules)
        self._interval.table().follow(self._standing)
        self._since = now

    def add(self, tree: Any, *, weight: Any = None, step: float | None = None) -> None:
        """Record a nested dict of numbers, strings and arrays.

        `weight` is the number of samples that the call stands for, or an array with a weight for
        each element. `step` orders the values of all ranks for `Window` and `Last`.
        """
        with self._lock.unheld():
            self._interval.add(tree, weight, step)

    def timer(self, name: str) -> Timer:
        """Return a context manager and decorator that adds the seconds spent under `name`.

        It does not wait for a GPU.
        """
        key = plain_key((), name)
        return Timer(self._clock, lambda seconds: self.add({key: seconds}))

    @property
    def skipped_nans(self) -> dict[str, int]:
        """How many NaN the last `reduce` skipped on all ranks, for each name that had any."""
        return dict(self._skipped_nans)

    def reduce(self) -> dict[Any, Any]:
        """Return the results of all ranks since the last `reduce`, and start a new interval.

        If it fails, the values stay; `drain` discards them. Collective: one allgather.
        """
        box = Box[dict[Any, Any]]({})
        self._reduce("Metrics.reduce", lambda: None, lambda results, nans, notes: results, box)
        return box.value

    def _feed(self) -> Feed:
        return Feed(self._comm, self._has_comm, self._clock, self._reduce)

    def _reduce(self, call: str, note: Callable[[], Any], finish: Finish[T], box: Box[T]) -> None:
        """Reduce, with each rank's `note()` in the same allgather. `finish` may still fail it."""

        def prepare() -> tuple[Partial, object, Any]:
            history = self._loaded, self._rounds if self._standing.cells else None
            return taken.table().export(float(now - since), self._worker()), history, note()

        with self._outer_lock.unheld():
            with self._lock.unheld():
                taken, since, now = self._interval, self._since, self._clock()
                self._begin_interval(now)
            try:
                partials, histories, notes = zip(*exchange(self._comm, call, prepare))
                states.check_same_history("Metrics", histories)
                results, total = pool(self._standing, partials)
                standing = total.standing()
                outcome = finish(results, total.nans, list(notes))
            except BaseException:
                self._put_back(taken, since)
                raise
            with self._lock.unheld():
                self._rounds = self._rounds + 1 if self._standing.cells else 0
                self._standing, self._skipped_nans, self._loaded = standing, total.nans, None
                box.value = outcome
                self._interval.table().follow(standing)

    def _put_back(self, taken: Interval, since: float) -> None:
        """Undo the start of a failed `reduce`, keeping what other threads have added since."""
        with self._lock.unheld():
            newer = self._interval.table()
            self._interval, self._since = taken, since
            refusals = taken.table().absorb_what_fits("during a failed reduce", newer)
        for refusal in refusals:
            warnings.warn(f"Values were dropped: {refusal}", stacklevel=4)

    def _worker(self) -> int:
        """A positive number that no other `Metrics` has, not even a forked copy of this one."""
        return self._identity + os.getpid()

    def drain(self) -> Partial:
        """Take this interval's values out, as a picklable partial for another's `merge`."""
        with self._outer_lock.unheld(), self._lock.unheld():
            now = self._clock()
            partial = self._interval.table().export(float(now - self._since), self._worker())
            self._begin_interval(now)
        return partial

    def merge(self, *partials: Partial) -> None:
        """Put in partials from `drain`, which stay unchanged. Their rules must match these."""
        for partial in partials:
            if not isinstance(partial, Partial):
                raise TypeError(
                    f"Each partial must come from Metrics.drain(), got {describe(partial)}. "
                    "Pass several as merge(*partials)."
                )
        sources = [(f"in partial {index}", partial) for index, partial in enumerate(partials)]
        own = "here", self._rules.labels
        for where, partial in sources:
            check_same_reducers([own, (where, partial.header.labels)], [partial])
        with self._lock.unheld():
            self._interval.table().absorb(sources)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in JSON types only. Right after `reduce`, any rank's serves all."""
        with self._outer_lock.unheld(), self._lock.unheld():
            table = self._interval.table()
            shared = {
                "keys": save_table(self._standing),
                "rounds": self._rounds,
                "skipped_nans": dict(self._skipped_nans),
            }
            extra = {"seconds": float(self._clock() - self._since), "merged_seconds": table.seconds}
            local = save_table(table)
        return states.seal("Metrics", self._comm, shared=shared, local=local, extra=extra)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a saved state. Every rank must load one from the same moment.

        What the saving rank had not yet shared is restored on that rank number alone.
        """
        states.check("Metrics", state)
        shared, extra = state["shared"], state["extra"]
        standing = Table(self._rules)
        standing.absorb([("in the state", load_table(shared["keys"], self._rules))])
        unshared = load_table(state["local"], self._rules)
        unshared.seconds = extra["merged_seconds"]
        interval = Interval(self._rules)
        if states.owns(state, self._comm):
            interval.table().absorb([("in the state", unshared)])
        interval.table().follow(standing)
        states.warn_if_inexact(state, self._comm, "reduce or log")
        with self._outer_lock.unheld(), self._lock.unheld():
            self._since = self._clock() - extra["seconds"]
            self._standing, self._interval = standing, interval
            self._skipped_nans, self._rounds = dict(shared["skipped_nans"]), shared["rounds"]
            self._loaded = states.digest(shared)

    def __repr__(self) -> str:
        with self._lock.unheld():
            cells = [*self._interval.table().cells.values(), *self._standing.cells.values()]
        keys = {cell.name: label_of(cell) for cell in cells}
        return "Metrics({" + ", ".join(f"{name!r}: {label}" for name, label in keys.items()) + "})"
