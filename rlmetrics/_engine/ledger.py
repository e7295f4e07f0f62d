"""Ledgers: how they merge, how they travel between workers, and the results that they give.

A ledger has a partial for each key. The public `Partial` is one worker's ledgers on their way to
another.

Marks keep the values of a copy from counting twice. Say that A holds 100 and is copied. A's ledger
gets a mark, and the copy keeps the 100 in a ledger apart, whose origin is that mark. A receiver
that has had the mark, as A has, leaves that ledger out. If the 100 has been mixed with other values
by then, it cannot be left out, and the receiver refuses.
"""

import copy
import dataclasses
import functools
import heapq
import itertools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

from rlmetrics._base.arrays import as_python
from rlmetrics._base.checks import in_context
from rlmetrics._engine.rules import NUMBER, ClashError, Key, Labels, Names, Rules, label_for
from rlmetrics.reducers.base import MERGED_BACK, THIS_WORKER, merge_all
from rlmetrics.trees import nest

K = TypeVar("K")
V = TypeVar("V")

MOST_FAULTS = 8
_MOST_WORKERS = 1024
MOST_MARKS = 1024

# Names the values that a `Metrics` had when it was copied or saved: its identity and a serial
# number, or else the state's checksum and 0.
Mark = tuple[int | str, int]


@dataclasses.dataclass(slots=True)
class Ledger:
    """Some values of an interval, or those carried over from earlier ones."""

    partials: dict[Key, Any] = dataclasses.field(default_factory=dict)  # As they first came.
    nans: dict[str, int] = dataclasses.field(default_factory=dict)  # How many, by name.
    # How long the intervals of each merged worker lasted.
    seconds: dict[int, float] = dataclasses.field(default_factory=dict)
    # Why calls were dropped, by the names of their leaves.
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    # Which of its values have been copied, and for each mark whether they came here by a copy.
    marks: dict[Mark, bool] = dataclasses.field(default_factory=dict)
    origin: Mark | None = None  # Set if these are just the values that a copy inherited.
    # By name, the last step of each leaf whose order matters. It does not travel.
    steps: dict[str, int] = dataclasses.field(default_factory=dict)

    def without_keys(self) -> "Ledger":
        return Ledger(seconds=self.seconds, faults=self.faults, marks=self.marks)

    def longest_seconds(self) -> float:
        return max(self.seconds.values(), default=0.0)

    def __reduce__(self) -> tuple[Any, ...]:
        # Most workers send the same keys. As one blob, they are unpickled only once.
        keys = pickle.dumps(list(map(tuple, self.partials)), pickle.HIGHEST_PROTOCOL)
        rest = self.nans, self.seconds, self.faults, self.marks, self.origin
        return _unpickled, (keys, list(self.partials.values()), *rest)


def _unpickled(keys: bytes, partials: list[Any], *rest: Any) -> Ledger:
    return Ledger(dict(zip(_unpickled_keys(keys), partials)), *rest)


@functools.lru_cache(maxsize=8)
def _unpickled_keys(keys: bytes) -> list[Key]:
    return list(map(Key._make, pickle.loads(keys)))


def merge(rules: Rules, ledgers: Sequence[Ledger], wheres: Sequence[str] = ()) -> Ledger:
    """Merge ledgers in order. An error names the key, and any `wheres`, such as "on rank 2"."""
    filled = [ledger.partials for ledger in ledgers if ledger.partials]
    partials = dict(filled[0]) if filled else {}  # Keys that only the first has need no work.
    for key, column in _by_key(filled[1:]).items():
        if key in partials:
            column.insert(0, partials[key])
        try:
            partials[key] = merge_all(rules.view(key).reducer, column)
        except Exception as error:
            _blame(rules, key, ledgers, wheres)
            raise in_context(repr(key.name), error) from error
    total = Ledger(partials)
    for ledger in ledgers:
        for name, count in ledger.nans.items():
            total.nans[name] = total.nans.get(name, 0) + count
        for worker, seconds in ledger.seconds.items():
            total.seconds[worker] = total.seconds.get(worker, 0.0) + seconds
        total.steps |= ledger.steps
        total.faults |= ledger.faults
        total.marks |= ledger.marks
    if len(total.seconds) > 2 * _MOST_WORKERS:  # A pool may bring a new worker with every task.
        longest = heapq.nlargest(_MOST_WORKERS, total.seconds.items(), key=lambda item: item[1])
        total.seconds = dict(longest)
    total.faults = newest(total.faults, MOST_FAULTS)
    total.marks = newest(total.marks, MOST_MARKS)
    return total


def _by_key(all_partials: Sequence[dict[Key, Any]]) -> dict[Key, list[Any]]:
    """Each key's partials in order. `zip` sorts those of neighbours with the same keys at once."""
    columns: dict[Key, list[Any]] = {}
    for keys, alike in itertools.groupby(all_partials, list):
        for key, column in zip(keys, zip(*[partials.values() for partials in alike])):
            columns.setdefault(key, []).extend(column)
    return columns


def _blame(rules: Rules, key: Key, ledgers: Sequence[Ledger], wheres: Sequence[str]) -> None:
    """Merge `key` again, one ledger at a time, to raise for the one that does not fit."""
    so_far: list[Any] = []
    for ledger, where in zip(ledgers, wheres):
        if key in ledger.partials:
            try:
                so_far = [merge_all(rules.view(key).reducer, [*so_far, ledger.partials[key]])]
            except Exception as error:
                raise in_context(f"{key.name!r} {where}", error) from error


def newest(items: dict[K, V], most: int) -> dict[K, V]:
    """The last `most` items."""
    return items if len(items) <= most else dict(list(items.items())[-most:])


def renamed(rules: Rules, ledger: Ledger, olds: Sequence[int], new: int) -> Ledger:
    """A copy with the values of the workers `olds`, in that order, as those of worker `new`."""
    partials = dict(ledger.partials)
    for key in partials:
        view = rules.view(key)
        if view.traits.labelled:
            for old in olds:
                partials[key] = view.reducer._with_worker(partials[key], old, new)
    seconds = {new if worker in olds else worker: each for worker, each in ledger.seconds.items()}
    return Ledger(
        partials, dict(ledger.nans), seconds, ledger.faults, dict(ledger.marks), ledger.origin
    )


class Partial:
    """The values that `Metrics.drain` takes out and `Metrics.merge` puts in.

    It is opaque and never changes. Its pickle is for processes with the same release of rlmetrics;
    to store values, use `Metrics.state_dict`.

    >>> from rlmetrics import Metrics
    >>> worker, driver = Metrics(), Metrics()
    >>> worker.add({"loss": 0.5})
    >>> partial: Partial = worker.drain()
    >>> driver.merge(partial)
    >>> driver.reduce()
    {'loss': 0.5}
    """

    def __init__(self, _ledgers: list[Ledger], _labels: Labels, _sender: int | None) -> None:
        self._ledgers = _ledgers  # Any that it inherited as a copy, and then its own.
        self._labels = _labels
        self._sender = _sender  # The identity of the `Metrics` that was drained.

    def __repr__(self) -> str:
        keys = {key for ledger in self._ledgers for key in ledger.partials}
        return f"<partial of {len(keys)} keys, for Metrics.merge>"


def pack(
    rules: Rules, ledgers: Sequence[Ledger], worker: int, seconds: float, sender: int | None = None
) -> Partial:
    """The ledgers of an interval of `seconds`, with their own values under the number `worker`."""
    packed = [renamed(rules, ledger, [MERGED_BACK, THIS_WORKER], worker) for ledger in ledgers]
    own = ledgers[-1]  # Inherited ones have no seconds.
    seconds += own.seconds.get(MERGED_BACK, 0.0)
    packed[-1].seconds = {worker: max(seconds, own.longest_seconds())}
    return Partial(packed, rules.labels, sender)


def unpack(rules: Rules, partials: Mapping[str, Partial], left_out: Set[int]) -> dict[str, Ledger]:
    """One ledger for each partial, under its words for errors, such as "on rank 2"."""
    ledgers = {}
    for where, partial in partials.items():
        parts = [ledger for ledger in partial._ledgers if id(ledger) not in left_out]
        ledgers[where] = parts[0] if len(parts) == 1 else merge(rules, parts)
    return ledgers


def counted_already(partials: Iterable[Partial], known: Callable[[Mark], bool | None]) -> set[int]:
    """The `id` of each inherited ledger to leave out. Raise if mixed values would count twice.

    `known(mark)` is None unless the receiver has had those values, and then whether by a copy.
    """
    seen: dict[Mark, bool] = {}
    left_out = set()
    marked = [ledger for partial in partials for ledger in partial._ledgers if ledger.marks]
    # Originals come first and then the later copies, which have all that the earlier ones have.
    for ledger in sorted(marked, key=lambda each: (each.origin is not None, -len(each.marks))):
        met = [mark for mark in ledger.marks if mark in seen or known(mark) is not None]
        if ledger.origin in met:
            left_out.add(id(ledger))
        # A drain only moves values, so they are there twice only if one side has them by a copy.
        elif any(ledger.marks[mark] or seen.get(mark) or known(mark) for mark in met):
            raise ValueError(
                "Some values would count twice, since a copy or a saved state of one Metrics has "
                "brought them too. Drain each copy straight into its original, or drain the "
                "original before you copy or save it."
            )
        else:
            seen |= ledger.marks
    return left_out


def check_same_rules(
    labels: Labels, here: str, partials: Mapping[str, Partial], more: Ledger
) -> None:
    """Raise unless all partials' rules agree with `labels`, on their keys and those of `more`."""
    others = {where: each._labels for where, each in partials.items() if each._labels != labels}
    if not others:
        return
    ledgers = [more, *(ledger for partial in partials.values() for ledger in partial._ledgers)]
    keys = [key for ledger in ledgers for key in ledger.partials if key.kind == NUMBER]
    for name, where in itertools.product(dict.fromkeys(key.name for key in keys), others):
        own = label_for(labels, name)
        theirs = label_for(others[where], name)
        if own != theirs:
            raise ValueError(
                f"{name!r} is reduced by {own} {here} but by {theirs} {where}. "
                "Build both with the same rules."
            )


def pool(rules: Rules, carried: Ledger, ranks: Sequence[Partial]) -> Ledger:
    """The one ledger of all ranks. Every rank gets the same, or the same error."""
    partials = {f"on rank {rank}": partial for rank, partial in enumerate(ranks)}
    check_same_rules(ranks[0]._labels, "on rank 0", partials, carried)
    ledgers = unpack(rules, partials, counted_already(ranks, known=lambda mark: None))
    total = merge(rules, list(ledgers.values()), list(ledgers))
    if not _go_together((*carried.partials, *total.partials)):
        names = Names()
        for where, ledger in {"in earlier intervals": carried, **ledgers}.items():
            names.claim(ledger.partials, where)
    return total


@functools.lru_cache(maxsize=4)  # Most intervals have the keys of the one before.
def _go_together(keys: tuple[Key, ...]) -> bool:
    try:
        Names().claim(keys, "")
    except ClashError:
        return False
    return True


def settle(rules: Rules, carried: Ledger, interval: Ledger) -> tuple[dict[Any, Any], Ledger]:
    """The results of `interval` on top of what was `carried` over, and what is carried on."""
    partials = merge(rules, [carried, interval]).partials if carried.partials else interval.partials
    seconds = interval.longest_seconds()
    # The keys of this interval come first in the results, and last in what is carried on.
    results = dict.fromkeys(interval.partials)
    carried_on = {}
    for key, partial in partials.items():
        view = rules.view(key)
        try:
            if key.kind == NUMBER or partial is not None:
                results[key] = _detached(view.reducer._result_after(partial, seconds))
            if view.traits.carried:
                carried_on[key] = view.reducer._carried(partial)
        except Exception as error:
            raise in_context(repr(key.name), error) from error
    return nest([(key.result_path, result) for key, result in results.items()]), Ledger(carried_on)


def _detached(result: Any) -> Any:
    """A user's reducer may return numpy scalars, or parts of a partial that is still in use."""
    if type(result) in (float, int):
        return result
    if isinstance(result, dict):
        return {key: _detached(value) for key, value in result.items()}
    return copy.deepcopy(as_python(result))
