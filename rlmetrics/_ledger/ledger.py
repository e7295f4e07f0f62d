"""A partial for each slot, and the one merge behind ranks, drains and saved states."""

import copy
import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from rlmetrics._base.arrays import as_python
from rlmetrics._base.checks import in_context
from rlmetrics._ledger.keys import NOTHING, Key
from rlmetrics.reducers.base import Form, merge_all
from rlmetrics.trees import nest

_MOST_SPANS = 1024


class Ledger:
    """The values of an interval, or those that stand from earlier ones."""

    __slots__ = ("faults", "keys", "load", "nans", "partials", "shapes", "spans", "tape", "waiting")

    def __init__(self) -> None:
        self.keys: dict[str, Key] = {}  # By slot, in order of first appearance.
        self.partials: dict[str, Any] = {}
        self.nans: dict[str, int] = {}  # By name.
        self.spans: dict[int, float] = {}  # How long each merged worker's intervals lasted.
        self.faults: dict[str, str] = {}  # Why calls were dropped, by the names of their keys.
        self.tape: list[Any] = []  # The calls that are yet to be folded in.
        self.load = 0  # About how many bytes their values take.
        self.waiting = 0  # How many of those calls have arrays on a device.
        self.shapes: dict[str, tuple[int, ...]] = {}  # Those of their rows, by slot.

    def copy(self) -> "Ledger":
        """A snapshot of a ledger whose tape is empty."""
        twin = Ledger()
        twin.commit(self)
        return twin

    def commit(self, changes: "Ledger", folded: int = 0, load: int = 0, waiting: int = 0) -> None:
        """In one step, take on `changes` and drop the first `folded` items of the tape."""
        self.keys |= changes.keys
        self.partials |= changes.partials
        self.nans |= changes.nans
        self.spans |= changes.spans
        self.faults |= changes.faults
        self.load -= load
        self.waiting -= waiting
        del self.tape[:folded]
        if len(self.spans) > 2 * _MOST_SPANS:  # A pool may bring a new worker with every task.
            self.spans = dict(heapq.nlargest(_MOST_SPANS, self.spans.items(), lambda s: s[1]))

    def seconds(self, own: float = 0.0, worker: int = 0) -> float:
        """The longest worker's time, where `worker` has spent `own` beside what it merged back."""
        return max([own + self.spans.get(worker, 0.0), *self.spans.values()])

    def changes_for(self, later: "Ledger") -> "Ledger":
        """What `commit` needs to merge `later` in."""
        mine = self.partials
        if not (mine or self.spans):
            return later
        changes = later.copy()
        for slot in [slot for slot in later.partials if slot in mine]:
            key, left, right = later.keys[slot], mine[slot], later.partials[slot]
            if key.is_mean:
                changes.partials[slot] = left[0] + right[0], left[1] + right[1]
            else:
                changes.partials[slot] = merged(key, [left, right])
        changes.count((name, self.nans.get(name, 0)) for name in later.nans)
        changes.spans = {w: self.spans.get(w, 0.0) + span for w, span in later.spans.items()}
        return changes

    def count(self, nans: Iterable[tuple[str, int]]) -> None:
        for name, count in nans:
            if count:
                self.nans[name] = self.nans.get(name, 0) + count

    def raise_faults(self, ranks: Sequence[dict[str, str]]) -> None:
        """Raise for the calls that any rank has dropped, and forget this one's."""
        if any(ranks):
            dropped = [
                f"A call{f' on rank {rank}' * (len(ranks) > 1)} with {names} was dropped: {why}"
                for rank, faults in enumerate(ranks)
                for names, why in faults.items()
            ]
            self.faults = {}
            raise ValueError(f"{' '.join(dropped[:8])} All other values stay for the next call.")

    def check_rows(self, key: Key, partial: Any) -> None:
        """Raise now what merging with `partial` would raise later."""
        if key.traits.form is not Form.VALUES and key.slot in self.partials:
            merged(key, [self.partials[key.slot], partial])

    def renamed(self, *changes: tuple[int, int]) -> dict[str, Any]:
        """The partials, with the values of each old worker as those of the new."""
        partials = dict(self.partials)
        for slot, key in self.keys.items():
            for old, new in changes if key.traits.ordered else ():
                partials[slot] = key.reducer._renamed(partials[slot], old, new)
        return partials

    def settle(self, interval: "Ledger", seconds: float) -> tuple[dict[Any, Any], "Ledger"]:
        """The results of `interval` on top of these standing values, and what stands after it."""
        keys, partials, standing, results = interval.keys, interval.partials, Ledger(), []
        if self.keys:  # They merge first, but do not push in front of the interval's keys.
            standing.keys = dict(self.keys)
            keys, partials = keys | self.keys, self.partials | self.changes_for(interval).partials
        for slot, key in keys.items():
            partial, place = partials[slot], key.place
            if key.is_mean and partial[1]:
                result = partial[0] / partial[1]
            else:
                try:
                    result = _fresh(key.reducer._result_after(partial, seconds))
                    if key.traits.standing:
                        standing.keys[slot] = key
                        standing.partials[slot] = key.reducer._carried(partial)
                except Exception as error:
                    raise in_context(repr(key.name), error) from error
            results.append((place, None if key.address[1] == NOTHING else result))
        return nest(results), standing


def merged(key: Key, partials: Sequence[Any], where: str = "") -> Any:
    try:
        return merge_all(key.reducer, partials)
    except Exception as error:
        raise in_context(f"{key.name!r} {where}".rstrip(), error) from error


def _fresh(result: Any) -> Any:
    """A user's reducer may return numpy scalars, or parts of a partial that is still in use."""
    if type(result) in (float, int):
        return result
    if isinstance(result, dict):
        return {key: _fresh(value) for key, value in result.items()}
    return copy.deepcopy(as_python(result))
