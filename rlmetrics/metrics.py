"""Collect nested metrics from any number of threads and ranks, and pool them."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsInt, TypeVar

from rlmetrics._base.arrays import Values
from rlmetrics._base.checks import check_callable, describe
from rlmetrics._base.compiling import uncompiled
from rlmetrics._engine import states
from rlmetrics._engine.lock import Lock, watch_forks
from rlmetrics._engine.rules import NONE, Key, KeysBySource
from rlmetrics._reduction.calls import Call
from rlmetrics._reduction.ledger import Ledger, with_worker_renamed
from rlmetrics._reduction.nested_rules import advice_on_rules
from rlmetrics._reduction.partial import Partial, Source, check_same_rules, new_keys, unpack
from rlmetrics._reduction.reading import check_step
from rlmetrics._reduction.rules import Rule, Rules, View, label_of
from rlmetrics._stateful import pooling, saving, worker
from rlmetrics._stateful.history import History
from rlmetrics._stateful.timer import Timer
from rlmetrics._stateful.worker import Interval, State
from rlmetrics.comm.protocol import Communicator, LocalComm, check_travels, resolve
from rlmetrics.reducers.base import MERGED_BACK
from rlmetrics.trees import Tree, plain_key

T = TypeVar("T")
N = TypeVar("N")

# The attributes that a copy builds anew. It takes all others along, a subclass's among them.
_REBUILT = ("_Metrics__state", "_worker_number", "_lock", "_outer_lock")

_COPY_WARNING = (
    "This Metrics is a copy (a pickle, a deep copy or a forked child's), and drain() returns "
    "values that it inherited along with its own. A driver that has the inherited ones will count "
    "them again. Call drain() or reduce() on the original before you copy it, or call drain() on "
    "the copy before you use it and discard the result."
)


class Metrics:
    """Records nested dicts of values, and reduces them as if all were in one process.

    It is safe to use from several threads. It can be pickled and copied, and a copy is a worker of
    its own. An *interval* here is the time from one `reduce` to the next.

    Args:
        rules: Reducers by pattern, such as `{"episode/**": Window(100)}`. A rule may also be a dict
            of reducers, for several views of one key. The first match wins, and these come before
            the default rules, which are case-sensitive: `min`, `min_*` and `*_min` take the
            minimum, and likewise for `max`; the rest take the mean. Patterns name leaves, such as
            `"perf/tokens"`, and are not nested like the data.
        comm: The ranks to pool over. None means this process alone.
        clock: Returns the time in seconds, for `Rate` and `timer`.

    >>> metrics = Metrics()
    >>> metrics.add({"loss": [1, 1, 1], "q": {"max": 2}})
    >>> metrics.add({"loss": 5, "q": {"max": 7}})
    >>> metrics.reduce()
    {'loss': 2.0, 'q': {'max': 7}}
    """

    # These two serve warnings only, and so stand outside the state.
    _has_added = False  # Whether it has taken in values since it became a copy.
    _advised_patterns: frozenset[str] = frozenset()

    def __init__(
        self,
        rules: Mapping[str, Rule] | None = None,
        *,
        comm: Communicator | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        check_callable("clock", clock)
        checked_rules = Rules(rules)
        self._comm = resolve(comm)
        self._has_comm = comm is not None
        self._clock = clock
        self._start_worker(self._empty_state(checked_rules, History()))

    def _start_worker(self, state: State) -> None:
        self.__state = state  # Two underscores leave `_state` to subclasses.
        self._worker_number = _new_worker_number()
        # `add` takes the inner lock only, so it goes on while `reduce` waits for other ranks.
        self._outer_lock = Lock("Metrics")
        self._lock = Lock("Metrics")
        watch_forks(self)

    def _empty_state(self, rules: Rules, history: History) -> State:
        interval = Interval(Ledger(), self._clock())
        return worker.new_state(rules, self._comm, Ledger(), interval, history, skipped_nans={})

    def add(
        self, tree: Tree, *, weight: Values | None = None, step: SupportsInt | None = None
    ) -> None:
        """Record some values. It does not communicate, and does not wait for a device.

        Args:
            tree: Nested dicts, named tuples or dataclasses. A leaf is a number, a string, None, or
                a list or an array of any shape, of which each element is one value.
            weight: How many samples the call stands for, which the elements of a leaf share. Or a
                mask or a weight for each element, with as many axes as each leaf.
            step: Orders the values of all ranks for `Window` and `Last`. It must fit in 64 bits.

        >>> metrics = Metrics()
        >>> metrics.add({"kl": [[1, 9], [3, 5]]}, weight=[[1, 0], [1, 1]])
        >>> metrics.add({"kl": 7}, weight=1)
        >>> metrics.reduce()
        {'kl': 4.0}
        """
        uncompiled(Metrics._add)(self, tree, weight, step)

    def _add(self, tree: Tree, weight: Values | None, step: SupportsInt | None) -> None:
        with self._lock.not_nested():
            checked_step = check_step(step)
            while self.__state.backlog.is_full():
                self.__state = worker.with_room(self.__state)
            is_in_table = self.__state.backlog.tables.take(tree, weight)
            if not is_in_table:
                call = self.__state.reader.read(tree, weight, checked_step, self._claim_for_call)
                if type(call) is Call and not call.special:  # Plain numbers need no copy or check.
                    self.__state.backlog.append_numbers(tree, call)
                else:
                    self.__state = worker.added(self.__state, call)
            self._has_added = True

    def _claim_for_call(self, keys: list[Key]) -> None:
        self._claim_names([("in this call", keys)])

    def _claim_names(self, keys_by_source: KeysBySource) -> None:
        """Claim the names of new keys, or raise if they clash with one that is in use."""
        clash = self.__state.names.try_claim_all(keys_by_source)
        if clash:  # Perhaps only with a name that has gone.
            self.__state = worker.with_fresh_names(self.__state)
            self.__state.names.claim_all(keys_by_source)

    def timer(self, name: str) -> Timer:
        """Return a context manager and decorator that adds the seconds spent.

        It does not wait for a device, so around asynchronous work it measures the dispatch.

        Args:
            name: The key to add them under.

        >>> metrics = Metrics(clock=iter([0, 1, 4, 9]).__next__)
        >>> with metrics.timer("seconds"):
        ...     pass
        >>> metrics.reduce()
        {'seconds': 3.0}
        """
        return Timer(self, plain_key((), name))

    @property
    def skipped_nans(self) -> dict[str, int]:
        """How many NaN the last `reduce` skipped on all ranks, for each name that had any.

        >>> metrics = Metrics()
        >>> metrics.add({"policy": {"loss": [1.0, float("nan")]}})
        >>> metrics.reduce(), metrics.skipped_nans
        ({'policy': {'loss': 1.0}}, {'policy/loss': 1})
        """
        return dict(self.__state.skipped_nans)

    def reduce(self) -> dict[Any, Any]:
        """Return the results of this interval, and start a new one. Collective: one allgather.

        If it fails, the values stay; `drain` discards them.

        Returns:
            The same nested dict on every rank, with the keys of all ranks.

        >>> metrics = Metrics()
        >>> metrics.add({"loss": [1, 3]})
        >>> metrics.reduce(), metrics.reduce()
        ({'loss': 2.0}, {})
        """
        ended: list[dict[Any, Any]] = []
        self._reduce("Metrics.reduce", _no_note, lambda results, nans, notes: results, ended.append)
        return ended[0]

    def _reduce(
        self,
        name: str,
        note: Callable[[], N],
        finish: Callable[[dict[Any, Any], dict[str, int], list[N]], T],
        keep: Callable[[T], None],
    ) -> None:
        """The work of `reduce` and of `Logger.log`.

        Args:
            name: That of the collective call, for errors.
            note: Gives what this rank sends with its values. Its error is raised on all ranks.
            finish: Gets the results, the count of NaN for each name, and every rank's note. If it
                raises, the values stay.
            keep: Gets what `finish` returned, in the step that ends the interval. It must be
                written in C, as a list's `append` is, so that no signal comes between the two.
        """
        with self._outer():
            try:
                with self._lock:
                    state = self._fold_backlog()
                    now = self._clock()
                    self.__state = worker.reduce_begun(state, now)
                messages = pooling.gather(self._comm, name, state, self._worker_number, now, note)
                self._raise_faults([message.faults for message in messages])
                results, total, carried, rounds = pooling.outcome_of(state, messages)
                self._warn_of_nested_rules(total, stacklevel=4)
                value = finish(results, dict(total.nans), [message.note for message in messages])
                with self._lock:
                    self.__state = worker.reduce_ended(self.__state, total, carried, rounds)
                    keep(value)
            except BaseException:
                with self._lock:
                    self._undo_reduce()
                raise

    def _outer(self) -> Lock:
        """Return the outer lock, or raise if this thread holds either lock already."""
        # The outer lock's holder may be waiting for the inner one, which would be a deadlock.
        self._lock.not_nested()
        return self._outer_lock.not_nested()

    def _fold_backlog(self) -> State:
        """Fold the backlog. The caller has both locks, so no reduce is under way."""
        self._undo_reduce()  # A second Ctrl-C may have kept a failed reduce from doing so.
        self.__state = worker.folded(self.__state)
        return self.__state

    def _undo_reduce(self) -> None:
        """Undo the start of a reduce that did not end, keeping what other threads have added."""
        if self.__state.sent is not None:
            self.__state, refusals = worker.reduce_undone(self.__state, self.__state.sent)
            for refusal in refusals:
                warnings.warn(f"Values were dropped: {refusal}", stacklevel=4)

    def _raise_faults(self, faults_of_ranks: Sequence[Mapping[str, str]]) -> None:
        """Raise once for the calls that any rank had to drop when it read their arrays."""
        if any(faults_of_ranks):
            with self._lock:
                self.__state = worker.without_faults(self.__state)
            raise pooling.dropped_calls_error(faults_of_ranks)

    def _warn_of_nested_rules(self, total: Ledger, stacklevel: int) -> None:
        advice = advice_on_rules(self.__state.rules, total.partials)
        new = [text for pattern, text in advice.items() if pattern not in self._advised_patterns]
        if new:
            self._advised_patterns = self._advised_patterns.union(advice)
            warnings.warn(" ".join(new), stacklevel=stacklevel)

    def peek(self, *, local: bool = False) -> dict[Any, Any]:
        """Return what `reduce` would now, and change nothing. Collective: one allgather.

        Args:
            local: If true, do not communicate. The results are then of what all ranks have shared
                so far, together with this rank's new values.

        >>> metrics = Metrics()
        >>> metrics.add({"kl": [1, 3]})
        >>> metrics.peek(), metrics.reduce()
        ({'kl': 2.0}, {'kl': 2.0})
        """
        comm = LocalComm() if local else self._comm
        with self._outer():
            with self._lock:
                state = self._fold_backlog()
                now = self._clock()
            messages = pooling.gather(
                comm, "Metrics.peek", state, self._worker_number, now, _no_note
            )
            outcome = pooling.outcome_of(state, messages)
            self._warn_of_nested_rules(outcome.total, stacklevel=3)
            return outcome.results

    def drain(self) -> Partial:
        """Take this interval's values out, and start a new one. It does not communicate.

        A pickle, a deep copy or a forked child inherits the original's interval. If it takes in
        more and then drains both together, it warns, since a driver would count those twice.

        Returns:
            A picklable partial, for the `merge` of another `Metrics` with the same rules.

        >>> worker, driver = Metrics(), Metrics()
        >>> worker.add({"loss": 0.5})
        >>> driver.merge(worker.drain())
        >>> worker.reduce(), driver.reduce()
        ({}, {'loss': 0.5})
        """
        with self._outer(), self._lock:
            state = self._fold_backlog()
            self._raise_faults([state.interval.ledger.faults])
            if state.has_inherited and self._has_added:
                warnings.warn(_COPY_WARNING, stacklevel=2)
            now = self._clock()
            partial = pooling.partial_of(state, self._worker_number, now)
            self.__state = worker.drained(state, now)
        return partial

    def merge(self, *partials: Partial) -> None:
        """Put the values of other workers into this interval: all of them, or none.

        Args:
            *partials: What their `drain` gave. Their rules must give each key the same reducer.

        >>> driver, workers = Metrics(), [Metrics(), Metrics()]
        >>> workers[0].add({"return": [1, 1, 1]})
        >>> workers[1].add({"return": 5})
        >>> driver.merge(*[worker.drain() for worker in workers])
        >>> driver.reduce()
        {'return': 2.0}
        """
        rules = self.__state.rules
        sources = [_source(index, partial) for index, partial in enumerate(partials)]
        for source in sources:
            check_same_rules(rules.labels, "here", source)
        with self._lock.not_nested():
            self._claim_names(list(new_keys(sources)))
            ledger = unpack(rules, sources)
            ledger = with_worker_renamed(rules, ledger, [self._worker_number], MERGED_BACK)
            self.__state = worker.merged(self.__state, ledger)
            self._has_added = True

    def reset(self) -> None:
        """Forget everything. It does not communicate.

        If any key is carried over from one interval to the next, every rank must reset.

        >>> metrics = Metrics()
        >>> metrics.add({"loss": 1})
        >>> metrics.reset()
        >>> metrics.reduce()
        {}
        """
        with self._outer(), self._lock:
            history = History(self.__state.history.rounds)
            self.__state = self._empty_state(self.__state.rules, history)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in JSON types only. Right after `reduce`, any rank's serves all.

        >>> import json
        >>> metrics, resumed = Metrics(), Metrics()
        >>> metrics.add({"loss": 0.5})
        >>> resumed.load_state_dict(json.loads(json.dumps(metrics.state_dict())))
        >>> resumed.reduce()
        {'loss': 0.5}
        """
        with self._outer(), self._lock:
            parts = saving.save(self._fold_backlog(), self._clock(), states.encode)
        return states.seal("Metrics", self._comm, **parts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a saved state. Every rank must load one from the same moment.

        Args:
            state: What `state_dict` gave, under rules that give its keys the same reducers. What
                the saving rank had not yet shared is restored on that rank number alone.

        >>> metrics = Metrics()
        >>> empty = metrics.state_dict()
        >>> metrics.add({"loss": 0.5})
        >>> metrics.load_state_dict(empty)
        >>> metrics.reduce()
        {}
        """
        states.check("Metrics", state)
        loaded = saving.from_state_dict(state, self.__state.rules, self._comm, self._clock())
        with self._outer(), self._lock:
            self.__state = loaded

    def __getstate__(self) -> dict[str, Any]:
        check_travels(self._comm)
        return self._copy_state()

    def _copy_state(self) -> dict[str, Any]:
        with self._outer(), self._lock:
            saved = saving.for_copy(self._fold_backlog(), self._clock())
        attributes = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return {**saved, "vars": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["vars"])
        self._start_worker(saving.from_copy(state, self._comm, self._clock()))
        self._become_copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Metrics:
        memo[id(self._comm)] = self._comm
        return states.deep_copy(self, self._copy_state(), memo)

    def _after_fork(self) -> None:
        self._worker_number = _new_worker_number()
        self._become_copy()

    def _become_copy(self) -> None:
        # A copy of a copy keeps both flags, so that a worker that is sent back still warns.
        if not self.__state.has_inherited:
            self.__state = worker.copied(self.__state)
            self._has_added = False

    def __repr__(self) -> str:
        with self._lock.not_nested():
            state = worker.folded(self.__state)
            self.__state = state
        keys = [*state.interval.ledger.partials, *state.carried.partials]
        views: dict[str, list[View]] = {key.name: [] for key in keys}
        for key in keys:
            if key.kind != NONE:
                views[key.name].append(state.rules.view(key))
        labels = [f"{name!r}: {label_of(own) if own else None}" for name, own in views.items()]
        return "Metrics({" + ", ".join(labels) + "})"


def _new_worker_number() -> int:
    """A positive number that no other `Metrics` has."""
    return 1 + int.from_bytes(os.urandom(7), "little")


def _source(index: int, partial: object) -> Source:
    if not isinstance(partial, Partial):
        raise TypeError(
            f"Each partial must come from Metrics.drain(), got {describe(partial)}. "
            "Pass several as merge(*partials)."
        )
    return Source(f"in partial {index}", partial)


def _no_note() -> None:
    return None
