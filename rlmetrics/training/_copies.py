"""Keep the observations that a Normalizer's copies inherit from counting twice.

What a Normalizer has not handed on only grows, until its next `drain` or `sync`. Once it is copied,
that stretch has a name, its *origin*. A copy keeps a snapshot of what it inherited, and goes on
with the very same moments. Whoever has counted that much of the origin subtracts the snapshot.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from rlmetrics._base.summary import EMPTY, Summary, pool
from rlmetrics.moments import Moments

T = TypeVar("T")

Marks = dict[str, float]  # For each origin, how many of its observations have been counted.
Snapshot = tuple[str, Moments, Marks]  # An origin, and its moments and marks when it was copied.

# What a Normalizer that saves a state notes under its checksum. Two that chanced to see the same
# observations have the same checksum, so two such marks never mean that anything is counted twice.
_SAVED = math.inf

# So that memory stays flat, only this many of the oldest and of the newest are kept.
_MARKS_AT_EACH_END = 500
_SNAPSHOTS_AT_EACH_END = 3


class Observed(NamedTuple):
    """The moments of one array of an observation, and which of its values copies may also have."""

    moments: Moments
    marks: Marks
    snapshots: list[Snapshot]  # Each is a part of the next, and the last is a part of `moments`.


def unmarked(moments: Moments) -> Observed:
    return Observed(moments, {}, [])


def marked(observed: Observed, origin: str) -> Observed:
    """Add a snapshot of all of it under `origin`, unless nothing is new since the last one."""
    moments, marks, snapshots = observed
    inherited = snapshots[-1][1]._seen if snapshots else 0
    if moments._seen == inherited:
        return observed
    marks = joined(marks, {origin: moments._seen})
    snapshots = [*snapshots, (origin, moments, marks)]
    return Observed(moments, marks, _ends_of(snapshots, _SNAPSHOTS_AT_EACH_END))


def saved(observed: Observed, checksum: str) -> Observed:
    """Note that a state has all of it. One that was loaded from that very state has noted so."""
    if checksum in observed.marks:
        return observed
    return observed._replace(marks=joined(observed.marks, {checksum: _SAVED}))


def rolled_back(observed: Observed, origin: str, checksum: str, earlier: Moments) -> Observed:
    """Go back to the moments of a state that it has marked, and to the marks that came before."""
    names = list(observed.marks)
    marks = {name: observed.marks[name] for name in names[: names.index(checksum)]}
    snapshots = [snapshot for snapshot in observed.snapshots if snapshot[0] in marks]
    return Observed(earlier, marks | {origin: earlier._seen}, snapshots)


def joined(first: Marks, second: Marks) -> Marks:
    """The marks of both."""
    greater = {origin: count for origin, count in second.items() if count > first.get(origin, 0)}
    if not greater:
        return first
    return dict(_ends_of(list((first | greater).items()), _MARKS_AT_EACH_END))


def _ends_of(items: list[T], count: int) -> list[T]:
    return items[:count] + items[count:][-count:]


def together(shared: Observed, new: Observed) -> Observed:
    """Pool two that have no value in common."""
    return Observed(shared.moments.merge(new.moments), joined(shared.marks, new.marks), [])


def merged(first: Observed, others: Iterable[Observed], known: Marks) -> Observed:
    """Add `others` to `first`, without what any of them or the marks `known` have counted."""
    moments, marks, snapshots = first
    for other in others:
        rest = other.moments
        if other.marks:
            counted, new_marks = _overlap(other, joined(known, marks))
            rest = _without(rest, counted)
            marks = joined(marks, new_marks)
        moments = moments.merge(rest)
    return Observed(moments, marks, snapshots)


def synced(shared: Observed, new_by_rank: list[Observed]) -> Observed:
    """Add what all ranks sent. The marks of `shared` may differ between ranks, so have no say."""
    pooled = merged(unmarked(shared.moments), new_by_rank, {})
    return pooled._replace(marks=joined(shared.marks, pooled.marks))


def beside(whole: Observed, own: Observed) -> Observed:
    """Return `whole` without what `own` also has."""
    counted, _ = _overlap(own, whole.marks)
    return Observed(_without(whole.moments, counted), whole.marks, [])


def _overlap(observed: Observed, known: Marks) -> tuple[Moments, Marks]:
    """The part of `observed` that `known` has counted, and the marks of the rest."""
    counted = Moments()
    covered: Marks = {}
    for origin, moments, marks in observed.snapshots:
        if known.get(origin, 0) >= moments._seen:
            counted = moments
            covered = marks
    rest = {}
    for origin, count in observed.marks.items():
        if covered.get(origin, 0) < min(count, known.get(origin, 0)) < _SAVED:
            raise ValueError(
                "Some of these observations would count twice: they also came by way of another "
                "copy or a state of their Normalizer, and cannot be told from the rest. Let each "
                "worker send its own drain(), and not a copy of itself. Or call drain() on a copy "
                "before you use it, and discard the result."
            )
        if count > covered.get(origin, 0):
            rest[origin] = count
    return counted, rest


def _without(whole: Moments, part: Moments) -> Moments:
    """Undo a merge with `part`.

    The extrema stay those of `whole`, and the rounding is relative to `whole`. Both are right
    again once the result is pooled with `part`, which is what each caller's other moments hold.
    """
    if not part._seen:
        return whole
    total = whole._summary
    gone = part._summary._replace(squares=-part._summary.squares)
    size = total.size - gone.size
    weight = total.weight - gone.weight
    with np.errstate(all="ignore"):
        centre, offset, squares = pool(total, gone, -gone.weight / np.maximum(weight, 1.0))
    spread = centre, offset, np.fmax(squares, 0.0)
    if whole._shape:
        fields = size, weight, *spread, total.low, total.high
        rest = Summary._make(np.where(size > 0, *pair) for pair in zip(fields, EMPTY))
    elif size:
        rest = Summary._make([size, weight, *map(float, spread), total.low, total.high])
    else:
        rest = EMPTY
    return Moments._from_parts(rest, whole._seen - part._seen, whole._shape)
