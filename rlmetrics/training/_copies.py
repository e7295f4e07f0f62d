"""Keep the observations that a Normalizer's copies inherit from counting twice.

What a Normalizer has not handed on only grows until its next `drain` or `sync`, and that stretch
has a name, its *origin*. A *mark* says how many observations of an origin some moments hold. A copy
also keeps a *snapshot* of what it inherited, which whoever has the mark subtracts. Any other
overlap is refused. To keep the inheritance apart instead would change a copy's speed and rounding.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from rlmetrics._base.summary import pool
from rlmetrics.moments import Moments

T = TypeVar("T")

Marks = dict[str, float]  # By origin, in the order in which their observations came.
Snapshots = dict[str, Moments]  # By origin. Each holds all that came before its mark.

# The origin of a state is its checksum, and this is its saver's mark. Two savers may have seen the
# same by chance, so two of these marks are no overlap.
_SAVED = math.inf

# So that memory stays flat, only this many of the oldest and of the newest are kept.
_MARKS_AT_EACH_END = 500
_SNAPSHOTS_AT_EACH_END = 3


class _Marked(Moments):
    """Moments of which copies may have a part."""

    __slots__ = ("marks", "snapshots")
    marks: Marks
    snapshots: Snapshots

    _from_parts = Moments._from_parts  # So `Moments.merge(self, other)` gives plain moments.

    def merge(self, other: Moments) -> Moments:
        return merged(self, [other], {})

    def __reduce__(self) -> tuple[Any, Any]:
        return with_marks, (plain(self), self.marks, self.snapshots)


def with_marks(moments: Moments, marks: Marks, snapshots: Snapshots) -> Moments:
    """Stored pickles call this by name, in the public module that imports it."""
    if not marks:
        return moments
    result = _Marked()
    result._summary = moments._summary
    result._seen = moments._seen
    result._shape = moments._shape
    result.marks = _ends_of(marks, _MARKS_AT_EACH_END)
    result.snapshots = _ends_of(snapshots, _SNAPSHOTS_AT_EACH_END)
    return result


with_marks.__module__ = "rlmetrics.training.normalizer"


def _ends_of(by_origin: dict[str, T], count: int) -> dict[str, T]:
    if len(by_origin) <= 2 * count:
        return by_origin
    items = list(by_origin.items())
    return dict(items[:count] + items[-count:])


def plain(moments: Moments) -> Moments:
    return Moments().merge(moments)


def marks_of(moments: Moments) -> Marks:
    return getattr(moments, "marks", {})


def snapshots_of(moments: Moments) -> Snapshots:
    return getattr(moments, "snapshots", {})


def copied(moments: Moments, origin: str) -> Moments:
    """Add a mark and a snapshot for all of `moments`."""
    if not moments._seen:
        return moments
    marks = marks_of(moments) | {origin: moments._seen}
    return with_marks(moments, marks, snapshots_of(moments) | {origin: plain(moments)})


def saved(moments: Moments, checksum: str) -> Moments:
    """Add a saver's mark, unless they were loaded from that very state."""
    marks = marks_of(moments).copy()
    marks.setdefault(checksum, _SAVED)
    return with_marks(moments, marks, snapshots_of(moments))


def rolled_back(moments: Moments, checksum: str, earlier: Moments) -> Moments:
    """Give the `earlier` moments of a state the marks that came before its own."""
    marks = itertools.takewhile(lambda mark: mark[0] != checksum, marks_of(moments).items())
    return with_marks(earlier, dict(marks), snapshots_of(moments))


def together(shared: Moments, new: Moments) -> Moments:
    """Pool two that have no observation in common."""
    return with_marks(Moments.merge(shared, new), marks_of(shared) | marks_of(new), {})


def merged(first: Moments, others: Iterable[Moments], known: Marks) -> Moments:
    """Add `others` to `first`, without what any of them or the marks `known` have counted."""
    total = first
    marks = marks_of(first)
    for other in others:
        known = known | marks
        total = Moments.merge(total, without(other, overlap(other, known)))
        marks = marks | {origin: n for origin, n in marks_of(other).items() if origin not in known}
    return with_marks(total, marks, snapshots_of(first))


def overlap(moments: Moments, known: Marks) -> Moments:
    """The part of `moments` that the marks `known` have counted. The last common mark decides."""
    for origin, count in reversed(marks_of(moments).items()):
        if origin not in known or known[origin] == count == _SAVED:
            continue
        if known[origin] < count or origin not in snapshots_of(moments):
            raise ValueError(
                "Some of these observations would count twice: they also came by way of another "
                "copy or a state of their Normalizer, and cannot be told from the rest. Let each "
                "worker send its own drain(), and not a copy of itself. Or call drain() on a copy "
                "before you use it, and discard the result."
            )
        return snapshots_of(moments)[origin]
    return Moments()


def without(whole: Moments, part: Moments) -> Moments:
    """Undo a merge with `part`, by pooling with its negative.

    The extrema stay those of `whole`, and the rounding is relative to `whole`. Both are right
    again once the result is pooled with `part`, which is what each caller's other moments hold.
    """
    if not part._seen:
        return whole
    total = whole._summary
    gone = part._summary._replace(squares=-part._summary.squares)
    weight = total.weight - gone.weight
    with np.errstate(all="ignore"):
        centre, offset, squares = pool(total, gone, -gone.weight / np.maximum(weight, 1.0))
    spread = centre, offset, np.fmax(squares, 0.0)
    rest = total.size - gone.size, weight, *spread, total.low, total.high
    return Moments._from_parts(rest, whole._seen - part._seen, whole._shape)
