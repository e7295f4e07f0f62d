"""Collect nested metrics from any number of threads and ranks, and pool them."""

import copy
import os
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, SupportsInt, TypeVar

from rlmetrics._base import codec, states
from rlmetrics._base.arrays import Values
from rlmetrics._base.checks import check_callable, describe
from rlmetrics._base.locks import Lock
from rlmetrics._base.records import unnamed
from rlmetrics._ledger.book import Book
from rlmetrics._ledger.feed import Box, Feed, Finish
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.partial import Partial, check_same_rules, freeze
from rlmetrics._ledger.pooling import Pool
from rlmetrics._ledger.rules import Rule, Rules, label_of
from rlmetrics._ledger.saving import load_ledger, save_ledger
from rlmetrics._ledger.timer import Timer
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, LocalComm, check_travels, resolve
from rlmetrics.reducers.base import THIS_WORKER
from rlmetrics.trees import Tree, plain_key

T = TypeVar("T")

_REBUILT = [
    "_rules",
    "_identity",
    "_pool",
    "_outer_lock",
    "_lock",
    "_since",
    "_book",
    "_history",
    "_skipped_nans",
    "_taken",
]


class _History(NamedTuple):
    """What the ranks compare, to know that they have been through the same."""

    rounds: int = 0  # Reductions so far.
    loaded: str | None = None  # The digest of a state that was loaded since the last.
    in_doubt: bool = False  # A reduce has failed here since, and may have ended on other ranks.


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
        self.reset()

    def reset(self) -> None:
        """Forget everything. If a key stands across intervals, every rank must reset."""
        self._replace(Book(self._rules, self._comm), 0.0, _History(), {})

    def _replace(self, book: Book, seconds: float, history: _History, nans: dict[str, int]) -> None:
        with self._outer_lock.unheld(), self._lock.unheld():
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
        with self._outer_lock.unheld():
            with self._lock.unheld():
                ledger, seconds = self._ledger().copy(), self._clock() - self._since
            ledger.faults = {}  # They stay for the next reduce.
            comm = LocalComm() if local else self._comm
            return self._settle(comm, "Metrics.peek", ledger, seconds, self._history, _no_note)[0]

    def _feed(self) -> Feed:
        locks = self._outer_lock, self._lock
        return Feed(
            self._comm,
            self._has_comm,
            self._clock,
            self._reduce,
            lambda: [*map(Lock.unheld, locks)],
        )

    def _reduce(self, call: str, note: Callable[[], Any], finish: Finish[T], box: Box[T]) -> None:
        with self._outer_lock.unheld():
            try:
                with self._lock.unheld():
                    taken, now, fresh = self._ledger(), self._clock(), Ledger()
                    since, history = self._since, self._history
                    self._history = _History(history.rounds, history.loaded, True)
                    self._taken, self._book.ledger, self._since = (taken, since), fresh, now
                results, total, standing, rounds, notes = self._settle(
                    self._comm, call, taken, now - since, history, note
                )
                outcome, history = finish(results, total.nans, notes), _History(rounds + 1)
                with self._lock.unheld():
                    self._book.prepare_for(standing, len(total.keys) + len(standing.keys))
                    self._book.standing, self._history, self._taken = standing, history, None
                    self._skipped_nans, box.value = total.nans, outcome
            except BaseException:
                with self._lock.unheld():
                    self._put_back()
                raise

    def _settle(
        self,
        comm: Communicator,
        call: str,
        ledger: Ledger,
        seconds: float,
        history: _History,
        note: Callable[[], Any],
    ) -> tuple[dict[Any, Any], Ledger, Ledger, int, list[Any]]:
        """The results, all ranks' ledger, the next standing one, the rounds so far, the notes."""
        standing, worker, seconds = self._book.standing, self._worker(), float(seconds)
        if type(comm) is LocalComm:
            ledger.raise_faults([ledger.faults])
            total, rounds, notes = self._pool.gather(standing, ledger), history.rounds, [note()]
            seconds = total.seconds(seconds, worker)
        else:

            def prepare() -> tuple[Any, ...]:
                partial = freeze(ledger, self._rules.labels, worker, seconds)
                return partial, tuple(history), bool(standing.keys), ledger.faults, note()

            partials, histories, stands, faults, all_notes = zip(*exchange(comm, call, prepare))
            ledger.raise_faults(faults)
            rounds = _check_histories([_History(*each) for each in histories], stands)
            total, notes = self._pool.gather(standing, partials), list(all_notes)
            seconds = total.seconds()
        results, standing = standing.settle(total, seconds)
        return results, total, standing, rounds, notes

    def _ledger(self) -> Ledger:
        """This interval's values. The caller has both locks, so no reduce is under way."""
        self._put_back()
        return self._book.fold()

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
        with self._outer_lock.unheld(), self._lock.unheld():
            ledger, now = self._ledger(), self._clock()
            ledger.raise_faults([ledger.faults])
            partial = freeze(ledger, self._rules.labels, self._worker(), float(now - self._since))
            fresh, history = Ledger(), self._history._replace(in_doubt=False)
            self._book.prepare_for(
                self._book.standing, len(ledger.keys) + len(self._book.standing.keys)
            )
            self._book.ledger, self._since, self._history = fresh, now, history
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
        return states.seal("Metrics", self._comm, **self._save(codec.encode)[0])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a saved state. Every rank must load one from the same moment.

        What the saving rank had not yet shared is restored on that rank number alone.
        """
        states.check("Metrics", state)
        book, shared = self._load(state, codec.decode, check=True), state["shared"]
        if not states.owns(state, self._comm):
            book.ledger = Ledger()
        states.warn_if_inexact(state, self._comm, "reduce or log")
        history = _History(shared["rounds"], states.digest(shared))
        self._replace(book, state["extra"]["seconds"], history, dict(shared["skipped_nans"]))

    def _save(self, encode: Callable[[Any], Any]) -> tuple[dict[str, Any], _History, Any]:
        with self._outer_lock.unheld(), self._lock.unheld():
            ledger = self._ledger()
            shared = {
                "keys": save_ledger(self._book.standing, encode),
                "rounds": self._history.rounds,
                "skipped_nans": dict(self._skipped_nans),
            }
            seconds = float(self._clock() - self._since)
            extra = {"seconds": seconds, "merged_seconds": ledger.seconds()}
            local = save_ledger(ledger, encode)
            return (
                {"shared": shared, "local": local, "extra": extra},
                self._history,
                {**ledger.faults},
            )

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
        parts, history, faults = self._save(unnamed)
        parts |= {"faults": faults}
        attributes = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return parts | {"history": tuple(history), "rules": self._rules.given, "vars": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Metrics.__init__(self, state["rules"])
        vars(self).update(state["vars"])  # The communicator is not asked for its rank.
        book, nans = self._load(state, unnamed, check=False), state["shared"]["skipped_nans"]
        book.ledger.faults = state["faults"]
        self._replace(book, state["extra"]["seconds"], _History(*state["history"]), nans)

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


def _check_histories(histories: list[_History], stands: tuple[bool, ...]) -> int:
    """Return the rounds so far, unless the ranks have not been through the same."""
    rounds = max(history.rounds for history in histories)
    for rank, history in enumerate(histories):
        if history.in_doubt and history.rounds < rounds:
            raise ValueError(
                f"A reduce failed or was interrupted on rank {rank} but ended on another, so its "
                "values would count twice. Load a state on every rank, or reset every rank."
            )
    tokens = [
        (each.loaded, each.rounds if any(stands) else None, s) for each, s in zip(histories, stands)
    ]
    states.check_same_history("Metrics", tokens)
    return rounds
