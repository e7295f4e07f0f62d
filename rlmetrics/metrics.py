"""Collect nested metrics from any number of threads and ranks, and pool them."""

import copy
import os
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, SupportsInt, TypeVar

from rlmetrics._base.arrays import Values
from rlmetrics._base.checks import check_callable, describe
from rlmetrics._base.records import unnamed
from rlmetrics._ledger.book import Book
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.partial import Partial, check_same_rules, freeze
from rlmetrics._ledger.pooling import History, Offer, Pool
from rlmetrics._ledger.rules import Rule, Rules, label_of
from rlmetrics._ledger.saving import load_ledger, save_ledger
from rlmetrics._stateful import codec, envelope
from rlmetrics._stateful.feed import Box, Feed, Finish
from rlmetrics._stateful.locks import Lock
from rlmetrics._stateful.timer import Timer
from rlmetrics.comm.protocol import Communicator, LocalComm, check_travels, resolve
from rlmetrics.reducers.base import THIS_WORKER
from rlmetrics.trees import Tree, plain_key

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
        rules: Mapping[str, Rule] | None = None,
        *,
        comm: Communicator | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        check_callable("clock", clock)
        self._rules = Rules(rules)
        self._comm, self._has_comm = resolve(comm), comm is not None
        self._clock = clock
        self._identity = int.from_bytes(os.urandom(7), "little")
        self._pool = Pool(self._rules)
        # `add` takes the inner lock only, so it goes on while `reduce` waits for other ranks.
        self._outer_lock, self._lock = Lock("Metrics"), Lock("Metrics")
        self._history = History()
        self.reset()

    def reset(self) -> None:
        """Forget everything. If a key stands across intervals, every rank must reset."""
        self._replace(Book(self._rules, self._comm), 0.0, History(self._history.rounds), {})

    def _replace(self, book: Book, seconds: float, history: History, nans: dict[str, int]) -> None:
        with self._outer(), self._lock:
            self._since = self._clock() - seconds
            self._book, self._history, self._skipped_nans = book, history, nans
            # The ledger that a reduce is sending, and when its interval began.
            self._taken: tuple[Ledger, float] | None = None

    def add(
        self, tree: Tree, *, weight: Values | None = None, step: SupportsInt | None = None
    ) -> None:
        """Record a nested dict of numbers, strings and arrays.

        `weight` is the number of samples that the call stands for, or an array with a weight for
        each element. `step` orders the values of all ranks for `Window` and `Last`.
        """
        lock = self._lock
        if lock._is_owned():
            lock.unheld()
        try:  # As safe as `with`, at half its cost.
            lock.acquire()
            self._book.add(tree, weight, step)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # Ctrl-C came while this thread waited for it.
                pass

    def timer(self, name: str) -> Timer:
        """Return a context manager and decorator that adds the seconds spent under `name`.

        It does not wait for a GPU.
        """
        return Timer(self, plain_key((), name))

    @property
    def skipped_nans(self) -> dict[str, int]:
        """How many NaN the last `reduce` skipped on all ranks, for each name that had any."""
        return dict(self._skipped_nans)

    def reduce(self) -> dict[Any, Any]:
        """Return the results of all ranks since the last `reduce`, and start a new interval.

        If it fails, the values stay; `drain` discards them. Collective: one allgather.
        """
        box = Box[dict[Any, Any]]({})
        self._reduce("Metrics.reduce", _no_note, lambda results, nans, notes: results, box)
        return box.value

    def peek(self, *, local: bool = False) -> dict[Any, Any]:
        """Return what `reduce` would now, and change nothing. Collective: one allgather.

        With `local=True` it does not communicate, and gives what all ranks have shared so far
        together with this rank's new values.
        """
        with self._outer():
            with self._lock:
                offer = self._offer(self._clock())
                offer = offer._replace(ledger=offer.ledger.copy())
            offer.ledger.faults = {}  # They stay for the next reduce.
            comm = LocalComm() if local else self._comm
            return self._pool.settle(comm, "Metrics.peek", offer, _no_note).results

    def _feed(self) -> Feed:
        return Feed(self._comm, self._has_comm, self._clock, self._reduce, self._outer)

    def _reduce(self, call: str, note: Callable[[], Any], finish: Finish[T], box: Box[T]) -> None:
        with self._outer():
            try:
                with self._lock:
                    now, fresh = self._clock(), Ledger()
                    offer = self._offer(now)
                    self._history = History(offer.history.rounds, offer.history.loaded, True)
                    self._taken = offer.ledger, self._since
                    self._book.ledger, self._since = fresh, now
                results, total, standing, rounds, notes = self._pool.settle(
                    self._comm, call, offer, note
                )
                outcome, history = finish(results, total.nans, notes), History(rounds + 1)
                with self._lock:
                    self._book.prepare_for(standing, total)
                    self._book.standing, self._history, self._taken = standing, history, None
                    self._skipped_nans, box.value = total.nans, outcome
            except BaseException:
                with self._lock:
                    self._put_back()
                raise

    def _outer(self) -> Lock:
        """The outer lock, unless this thread has either: another might be waiting for that one."""
        self._lock.unheld()
        return self._outer_lock.unheld()

    def _offer(self, now: float) -> Offer:
        """This rank's values. The caller has both locks, so no reduce is under way."""
        self._put_back()
        book, seconds = self._book, float(now - self._since)
        return Offer(book.fold(), book.standing, self._worker(), seconds, self._history)

    def _put_back(self) -> None:
        """Undo the start of a reduce that did not end, keeping what other threads have added."""
        if self._taken is not None:
            taken, since = self._taken
            book, refusals = self._book.behind(taken)
            self._book, self._since, self._taken = book, since, None
            for refusal in refusals:
                warnings.warn(f"Values were dropped: {refusal}", stacklevel=4)

    def _worker(self) -> int:
        """A positive number that no other `Metrics` has, not even a forked copy of this one."""
        return self._identity + os.getpid()

    def drain(self) -> Partial:
        """Take this interval's values out, as a picklable partial for another's `merge`."""
        with self._outer(), self._lock:
            now = self._clock()
            ledger, standing, worker, seconds, history = self._offer(now)
            ledger.raise_faults([ledger.faults])
            partial = freeze(ledger, self._rules.labels, worker, seconds)
            self._book.prepare_for(standing, ledger)
            self._book.ledger, self._since, self._history = Ledger(), now, History(*history[:2])
        return partial

    def merge(self, *partials: Partial) -> None:
        """Put in partials from `drain`, which stay unchanged. Their rules must match these."""
        sources = [(f"in partial {index}", partial) for index, partial in enumerate(partials)]
        for partial in partials:
            if not isinstance(partial, Partial):
                raise TypeError(
                    f"Each partial must come from Metrics.drain(), got {describe(partial)}. "
                    "Pass several as merge(*partials)."
                )
        check_same_rules(("here", self._rules.labels), sources)
        with self._lock.unheld():
            self._book.merge(sources, self._worker())

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in JSON types only. Right after `reduce`, any rank's serves all."""
        parts, _ = self._save(codec.encode)
        return envelope.seal("Metrics", self._comm, **parts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a saved state. Every rank must load one from the same moment.

        What the saving rank had not yet shared is restored on that rank number alone.
        """
        envelope.check("Metrics", state)
        book, shared = self._load(state, codec.decode, check=True), state["shared"]
        if not envelope.owns(state, self._comm):
            book.ledger = Ledger()
        envelope.warn_if_inexact(state, self._comm, "reduce or log")
        history = History(shared["rounds"], envelope.digest(shared))
        self._replace(book, state["extra"]["seconds"], history, dict(shared["skipped_nans"]))

    def _save(self, encode: Callable[[Any], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parts of a state, and what only a copy takes along."""
        with self._outer(), self._lock:
            ledger, standing, _, seconds, history = self._offer(self._clock())
            shared = {"keys": save_ledger(standing, encode), "rounds": history.rounds}
            parts = {
                "shared": shared | {"skipped_nans": self.skipped_nans},
                "local": save_ledger(ledger, encode),
                "extra": {"seconds": seconds, "merged_seconds": ledger.seconds()},
            }
            return parts, {"history": tuple(history), "faults": dict(ledger.faults)}

    def _load(self, parts: Mapping[str, Any], decode: Callable[[Any], Any], check: bool) -> Book:
        book = Book(self._rules, self._comm)
        book.standing = load_ledger(parts["shared"]["keys"], self._rules, decode, check)
        book.ledger = load_ledger(parts["local"], self._rules, decode, check)
        book.ledger.spans = {THIS_WORKER: parts["extra"]["merged_seconds"]}
        book.forget()
        return book

    def __getstate__(self) -> dict[str, Any]:
        check_travels(self._comm)
        return self._copy_state()

    def _copy_state(self) -> dict[str, Any]:
        """In the layout of a state, so that a pickle names no private class."""
        (parts, more), rebuilt = (
            self._save(unnamed),
            {*vars(Metrics())} - {"_comm", "_has_comm", "_clock"},
        )
        attributes = {name: value for name, value in vars(self).items() if name not in rebuilt}
        return parts | more | {"rules": self._rules.given, "vars": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Metrics.__init__(self, state["rules"])
        vars(self).update(state["vars"])  # The communicator is not asked for its rank.
        book, nans = self._load(state, unnamed, check=False), state["shared"]["skipped_nans"]
        book.ledger.faults = state["faults"]
        self._replace(book, state["extra"]["seconds"], History(*state["history"]), nans)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Metrics":
        memo[id(self._comm)] = self._comm
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._copy_state(), memo))
        return twin

    def __repr__(self) -> str:
        with self._lock.unheld():
            keys = [*self._book.fold().keys.values(), *self._book.standing.keys.values()]
        views: dict[str, dict[str | None, Any]] = {}
        for key in keys:
            views.setdefault(key.name, {})[key.view.name] = key.view
        labels = (f"{name!r}: {label_of(tuple(each.values()))}" for name, each in views.items())
        return "Metrics({" + ", ".join(labels) + "})"


def _no_note() -> None:
    return None
