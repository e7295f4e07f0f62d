"""Collect nested metrics from any number of threads and ranks, and pool them."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple, SupportsInt, TypeVar, cast

from rlmetrics._base.arrays import Values, uncompiled
from rlmetrics._base.checks import check_callable, describe, whole_number
from rlmetrics._engine import states, worker
from rlmetrics._engine.ledger import Partial, settle
from rlmetrics._engine.lock import Lock, watch_forks
from rlmetrics._engine.rules import NONE, ClashError, Rule, Rules, View, label_of
from rlmetrics.comm.protocol import Communicator, LocalComm, check_travels, resolve
from rlmetrics.reducers.base import FIRST_RANK, NO_STEP
from rlmetrics.trees import Tree, plain_key

T = TypeVar("T")
N = TypeVar("N")
F = TypeVar("F", bound=Callable[..., Any])

# The attributes that a copy builds anew. It takes all others along, a subclass's among them.
_REBUILT = ("_Metrics__state", "_lock", "_outer_lock")


class Metrics:
    """Records nested dicts of values, and reduces them as if all were in one process.

    It is safe to use from several threads. It can be pickled and copied, and a copy is a worker of
    its own. An *interval* here is the time from one `reduce` to the next.

    Args:
        rules: Reducers by pattern, such as `{"episode/**": Window(100)}`. A rule may also be a dict
            of reducers, for several views of one key. A pattern with no wildcard also covers the
            branch of that name, where a dict is nested rules. The first match wins. A key with no
            rule takes the extreme if its first or last word is min or max, and else the mean.
        comm: The ranks to pool over. None means this process alone.
        clock: Returns the time in seconds, for `Rate` and `timer`.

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
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        check_callable("clock", clock)
        checked_rules = Rules(rules)
        self._comm = resolve(comm)
        self._has_comm = comm is not None
        self._clock = clock
        self._start_worker(worker.empty_state(checked_rules, self._comm, clock()))

    def _start_worker(self, state: worker.State) -> None:
        self.__state = state  # Two underscores leave `_state` to subclasses.
        # `add` takes the inner lock only, so it goes on while `reduce` waits for other ranks.
        self._outer_lock = Lock("Metrics")
        self._lock = Lock("Metrics")
        watch_forks(self)

    def add(
        self, tree: Tree, *, weight: Values | None = None, step: SupportsInt | None = None
    ) -> None:
        """Record some values. It does not communicate, and does not wait for a device.

        Args:
            tree: Nested dicts, named tuples or dataclasses. A leaf is a number, a string, None, or
                a list or an array of any shape, of which each element is one value. An array of
                bools `_key` beside `key` is its mask, as in Gymnasium's vector infos.
            weight: How many samples the call stands for, which the elements of a leaf share. Or a
                mask or a weight for each element, with as many axes as each leaf.
            step: Orders the values of all ranks for `Window` and `Last`. It must fit in 64 bits.
                A value with no step takes the last one that its key had in this interval.

        >>> metrics = Metrics()
        >>> metrics.add({"kl": [[1, 9], [3, 5]]}, weight=[[1, 0], [1, 1]])
        >>> metrics.add({"kl": 7}, weight=1)
        >>> metrics.reduce()
        {'kl': 4.0}
        """
        if "torch._dynamo" in sys.modules:  # What `uncompiled` asks, but at a fifth of its cost.
            _add_uncompiled(self, tree, weight, step)
        else:
            Metrics._add(self, tree, weight, step)

    def _add(self, tree: Tree, weight: Values | None, step: SupportsInt | None) -> None:
        with self._lock.not_nested():
            checked_step = NO_STEP if step is None else _checked_step(step)
            try:
                return self.__state.collector.add(tree, weight, checked_step)
            except ClashError:  # Perhaps only with a key that has gone.
                pass
            self.__state.collector.claim_names_anew()
            self.__state.collector.add(tree, weight, checked_step)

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

    @uncompiled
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
                outcome = self._set_aside_and_pool(name, note)
                results, carried = settle(self.__state.rules, self.__state.carried, outcome.total)
                value = finish(results, dict(outcome.total.nans), outcome.notes)
                with self._lock:
                    self.__state = worker.reduced(self.__state, outcome, carried)
                    keep(value)
                    self.__state.remember(outcome.total.marks)
            finally:
                with self._lock:
                    self._settled_state()

    @uncompiled
    def sync(self) -> None:
        """Pool the ranks' values, and let the interval go on. Collective: one allgather.

        It hands all values to rank 0, whose state then resumes exactly on any number of ranks.
        Call it to save between two logs.

        >>> from rlmetrics.testing import run_ranks
        >>> def rank(comm):
        ...     metrics = Metrics(comm=comm)
        ...     metrics.add({"loss": comm.rank})
        ...     metrics.sync()
        ...     return metrics.state_dict()
        >>> resumed = Metrics()
        >>> resumed.load_state_dict(run_ranks(rank, 2)[0])
        >>> resumed.reduce()
        {'loss': 0.5}
        """
        with self._outer():
            try:
                outcome = self._set_aside_and_pool("Metrics.sync", _no_note)
                with self._lock:
                    self.__state = worker.synced(self.__state, outcome, self._comm.rank)
                    self.__state.remember(outcome.total.marks)
            finally:
                with self._lock:
                    self._settled_state()

    def _set_aside_and_pool(self, name: str, note: Callable[[], Any]) -> worker.Pooled:
        with self._lock:
            state = self._settled_state()
            now = self._clock()
            partial = worker.packed(state, FIRST_RANK + self._comm.rank, now)
            self.__state = worker.set_aside(state, now)
        messages = worker.gather(self._comm, name, state, partial, note)
        worker.check_faults(state, [message.partial for message in messages])
        return worker.pooled(state, messages)

    def _outer(self) -> Lock:
        """Return the outer lock, or raise if this thread holds either lock already."""
        # The outer lock's holder may be waiting for the inner one, which would be a deadlock.
        self._lock.not_nested()
        return self._outer_lock.not_nested()

    def _settled_state(self) -> worker.State:
        """The state, with the values of a reduce that did not end put back. It needs both locks."""
        state = self.__state
        if state.sent is not None:
            self.__state = worker.put_back(state, state.sent.collector.fold())
        return self.__state

    @uncompiled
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
                state = self._settled_state()
                partial = worker.packed(state, FIRST_RANK + comm.rank, self._clock())
            messages = worker.gather(comm, "Metrics.peek", state, partial, _no_note)
            results, _ = settle(state.rules, state.carried, worker.pooled(state, messages).total)
            return results

    @uncompiled
    def drain(self) -> Partial:
        """Take this interval's values out, and start a new one. It does not communicate.

        A copy or a loaded state hands on what it inherited too, which a `merge` counts only once.

        Returns:
            A picklable partial, for the `merge` of another `Metrics` with the same rules.

        >>> worker, driver = Metrics(), Metrics()
        >>> worker.add({"loss": 0.5})
        >>> driver.merge(worker.drain())
        >>> worker.reduce(), driver.reduce()
        ({}, {'loss': 0.5})
        """
        with self._outer(), self._lock:
            state = self._settled_state()
            now = self._clock()
            partial = worker.packed(state, state.number, now)
            worker.check_faults(state, [partial])
            self.__state = worker.drained(state, now)
        return partial

    @uncompiled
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
        for partial in partials:
            if not isinstance(partial, Partial):
                raise TypeError(
                    f"Each partial must come from Metrics.drain(), got {describe(partial)}. "
                    "Pass several as merge(*partials)."
                )
        with self._lock.not_nested():
            worker.take_in(self.__state, partials)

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
            old = self.__state
            new = worker.empty_state(old.rules, self._comm, self._clock())
            self.__state = new._replace(
                number=old.number, history=worker.History(old.history.rounds)
            )

    @uncompiled
    def state_dict(self) -> dict[str, Any]:
        """Return the state, in JSON types. Right after `reduce` or `sync`, rank 0's serves all.

        >>> import json
        >>> metrics, resumed = Metrics(), Metrics()
        >>> metrics.add({"loss": 0.5})
        >>> resumed.load_state_dict(json.loads(json.dumps(metrics.state_dict())))
        >>> resumed.reduce()
        {'loss': 0.5}
        """
        with self._outer(), self._lock:
            return worker.state_dict(self._settled_state(), self._comm, self._clock())

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Replace everything with a saved state. Every rank must load one from the same moment.

        Args:
            state: What `state_dict` gave. What the saving rank had not yet pooled is restored on
                that rank number alone.
            strict: False loads what there is, and drops the keys whose reducer has changed.

        Raises:
            ValueError: If the state is damaged. With `strict`, also if the rules give one of its
                keys another reducer, or if a `Lifetime` would lack other ranks' values for good.

        >>> metrics = Metrics()
        >>> empty = metrics.state_dict()
        >>> metrics.add({"loss": 0.5})
        >>> metrics.load_state_dict(empty)
        >>> metrics.reduce()
        {}
        """
        states.check("Metrics", state)
        with self._outer(), self._lock:
            self.__state = worker.after_load(self.__state, state, self._comm, self._clock(), strict)

    def __getstate__(self) -> dict[str, Any]:
        check_travels(self._comm)
        return self._copy_state()

    def _copy_state(self) -> dict[str, Any]:
        with self._outer(), self._lock:
            saved = worker.for_pickle(self._settled_state(), self._clock())
        attributes = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return {**saved, "vars": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["vars"])
        self._start_worker(worker.from_pickle(state, self._comm, self._clock()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Metrics:
        memo[id(self._comm)] = self._comm
        return states.deep_copy(self, self._copy_state(), memo)

    def _before_fork(self) -> None:
        self.__state.mark()

    def _after_fork(self) -> None:
        self.__state = worker.forked(self.__state)

    def __repr__(self) -> str:
        with self._lock.not_nested():
            collector = self.__state.collector
            collector.fold()
            keys = list(collector.folded_keys())
        views: dict[str, dict[str | None, View]] = {key.name: {} for key in keys}
        for key in keys:
            if key.kind != NONE:
                views[key.name][key.view] = collector.rules.view(key)
        labels = [f"{name!r}: {label_of(own) if own else None}" for name, own in views.items()]
        return "Metrics({" + ", ".join(labels) + "})"


_add_uncompiled = uncompiled(Metrics._add)


def _checked_step(step: object) -> int:
    number = whole_number("step", step)
    if not NO_STEP < number < 2**63:
        raise ValueError(f"step must fit in 64 bits, got {number}.")
    return number


def _no_note() -> None:
    return None


class _Start(NamedTuple):
    frame: FrameType
    thread: int
    time: float


class Timer:
    """What `Metrics.timer` returns: a context manager, and a decorator of functions and coroutines.

    Each use adds its seconds as one value, also if the timed code raises. Uses may nest, and may
    overlap among threads and coroutines.

    >>> metrics = Metrics(clock=iter([0, 1, 4, 9]).__next__)
    >>> timer: Timer = metrics.timer("seconds")
    >>> with timer:
    ...     pass
    >>> metrics.reduce()
    {'seconds': 3.0}
    """

    def __init__(self, _metrics: Metrics, _key: str | int) -> None:
        self._metrics = _metrics
        self._key = _key
        self._starts: list[_Start] = []

    def __enter__(self) -> None:
        self._starts.append(_Start(sys._getframe(1), threading.get_ident(), self._metrics._clock()))

    def __exit__(self, *exception: object) -> None:
        now = self._metrics._clock()
        start = self._start_for(sys._getframe(1))
        self._starts.remove(start)
        self._metrics.add({self._key: now - start.time})

    def _start_for(self, frame: FrameType) -> _Start:
        """A `with` ends in the frame where it began, which tells coroutines on one thread apart."""
        starts = self._starts.copy()
        in_frame = [start for start in starts if start.frame is frame]
        in_thread = [start for start in starts if start.thread == threading.get_ident()]
        # An `ExitStack` enters and leaves from other frames, and perhaps from another thread.
        candidates = in_frame or in_thread or starts
        return candidates[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._metrics).timer, (self._metrics, self._key)

    def __call__(self, function: F) -> F:
        """Return `function` with each of its calls timed.

        Args:
            function: A function or a coroutine function, but no generator.

        >>> metrics = Metrics(clock=iter([0, 1, 4, 9]).__next__)
        >>> @metrics.timer("seconds")
        ... def update():
        ...     pass
        >>> update()
        >>> metrics.reduce()
        {'seconds': 3.0}
        """
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{function!r} is a generator, whose call returns before its work is done. "
                "Put `with metrics.timer(...)` inside it."
            )

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        return cast(F, timed_coroutine if inspect.iscoroutinefunction(function) else timed)
