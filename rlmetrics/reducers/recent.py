"""Reducers of the newest values. `_ages` says what is newest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, SupportsInt

import numpy as np

from rlmetrics._base.arrays import Array, as_python
from rlmetrics._base.checks import describe, whole_number
from rlmetrics.reducers._ages import Newest, Recent, merge_newest, merge_recent
from rlmetrics.reducers.base import NO_STEP, THIS_WORKER, Reducer, Traits, built_in
from rlmetrics.reducers.basic import Mean, Sum

_MEAN = Mean()


def check_inner(of: object) -> None:
    """Check the reducer that a `Window` or a `Lifetime` applies."""
    if not isinstance(of, Reducer):
        raise TypeError(f"of must be a reducer such as Mean(), got {describe(of)}.")
    if of._traits.carried and not isinstance(of, Sum):
        raise ValueError(
            f"of cannot be Window, Lifetime, Ema or Rate, got {of!r}. "
            "To reduce a value in two ways, give its rule a dict of reducers."
        )


class _Ordered(Reducer):
    """A reducer whose partial knows the age of its values."""

    _partial_type: type[Newest | Recent]

    def _named(self, partial: Any) -> Newest | Recent | None:
        """The partial with its field names, or None if a subclass makes partials of its own."""
        if isinstance(partial, tuple) and len(partial) == len(self._partial_type._fields):
            return self._partial_type(*partial)
        return None

    def _at_step(self, partial: Any, step: int) -> Any:
        named = self._named(partial)
        return partial if named is None else named.at_step(step)

    def _with_worker(self, partial: Any, old: int, new: int) -> Any:
        named = self._named(partial)
        return partial if named is None else named.with_worker(old, new)

    def _carried(self, partial: Any) -> Any:
        named = self._named(partial)
        return partial if named is None else named.carried()


@built_in()
class Last(_Ordered):
    """The newest value of the interval, or NaN with none.

    A greater `step` in `add` is newer. Without steps, the ranks' values are interleaved evenly.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"lr": 0.2}, {"lr": 0.1}], rules={"lr": Last()})
    {'lr': 0.1}
    """

    _traits = Traits(ordered=True, picks=True)
    _partial_type = Newest

    def empty(self) -> Any:
        return None

    def partial(self, values: Array, weights: Array | None) -> Any:
        return Newest(as_python(values[-1]), NO_STEP, THIS_WORKER, len(values) - 1, len(values))

    def merge(self, left: Any, right: Any) -> Any:
        if left is None:
            return right
        if right is None:
            return left
        return merge_newest(Newest(*left), Newest(*right))

    def result(self, partial: Any) -> Any:
        return math.nan if partial is None else Newest(*partial).value

    def _partial_at_steps(self, values: Array, weights: Array | None, steps: Array) -> Newest:
        number = int(np.flatnonzero(steps == steps.max())[-1])
        value = as_python(values[number])
        return Newest(value, int(steps[number]), THIS_WORKER, number, len(values))


@built_in("_size", "_of", "_form")  # Only pickles of earlier releases have the last.
class Window(_Ordered):
    """Another reducer over the newest values of all ranks together, across intervals.

    A greater `step` in `add` is newer. Without steps, the ranks' values are interleaved evenly.

    Args:
        size: How many values to keep, or how many rows for `Mean(axis=0)` and `Concat()`.
        of: What to make of them. It cannot be `Window`, `Lifetime`, `Ema` or `Rate`.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"r": [0, 0, 4]}, {"r": 8}], rules={"r": Window(2)})
    {'r': 6.0}
    """

    _partial_type = Recent

    def __init__(self, size: SupportsInt, of: Reducer = _MEAN) -> None:
        check_inner(of)
        self._size = whole_number("size", size, minimum=1)
        self._of = of

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size}, of={self._of!r})"

    @property
    def _traits(self) -> Traits:
        return Traits(self._of._traits.form, keeps=self._size, ordered=True, carried=True)

    def empty(self) -> Any:
        return Recent(np.empty(0), np.empty(0), np.empty((0, 3), np.int64), {})

    def partial(self, values: Array, weights: Array | None) -> Any:
        kept = np.arange(max(len(values) - self._size, 0), len(values))
        return Recent.of(values, weights, kept, NO_STEP)

    def merge(self, left: Any, right: Any) -> Any:
        return self._merge_many([left, right])

    def result(self, partial: Any) -> Any:
        recent = Recent(*partial)
        if recent.values.shape == (0,):
            return self._of.result(self._of.empty())
        return self._of.result(self._of.partial(recent.values.copy(), recent.weights.copy()))

    def _partial_at_steps(self, values: Array, weights: Array | None, steps: Array) -> Recent:
        kept = steps.argsort(kind="stable")[-self._size :]
        return Recent.of(values, weights, kept, steps[kept])

    def _merge_many(self, partials: Sequence[Any]) -> Recent:
        return merge_recent(partials, self._size)

    def _kept_count(self, partial: Any) -> int:
        return int(Recent(*partial).values.size) if self._is_built_in() else 0
