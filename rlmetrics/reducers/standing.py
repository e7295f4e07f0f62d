"""Reducers that take another one across intervals or over time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from rlmetrics._base.arrays import Array, as_float
from rlmetrics._base.checks import real_number
from rlmetrics.reducers.base import Reducer
from rlmetrics.reducers.basic import Mean, Sum, Total
from rlmetrics.reducers.recent import check_inner

_MEAN, _SUM = Mean(), Sum()


class Lifetime(Reducer):
    """`of` over everything since the start.

    >>> from rlmetrics import Metrics
    >>> metrics = Metrics({"steps": Lifetime()})
    >>> for steps in (100, 50):
    ...     metrics.add({"steps": steps})
    ...     metrics.reduce()
    {'steps': 100}
    {'steps': 150}
    """

    _standing = True

    def __init__(self, of: Reducer = _SUM) -> None:
        check_inner(of)
        self._of = of
        self._form, self._ordered = of._form, of._ordered

    def __repr__(self) -> str:
        return f"{type(self).__name__}(of={self._of!r})"

    @functools.cached_property
    def _built_in(self) -> bool:
        return type(self) is Lifetime and self._of._built_in

    def empty(self) -> Any:
        return self._of.empty()

    def partial(self, values: Array, weights: Array | None) -> Any:
        return self._of.partial(values, weights)

    def merge(self, left: Any, right: Any) -> Any:
        return self._of.merge(left, right)

    def result(self, partial: Any) -> Any:
        return self._of.result(partial)

    def _partial_at(self, values: Array, weights: Array | None, steps: Array | int) -> Any:
        return self._of._partial_at(values, weights, steps)

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        return self._of._merge_many(partials)

    def _signed(self, partial: Any, worker: int) -> Any:
        return self._of._signed(partial, worker)

    def _carried(self, partial: Any) -> Any:
        return self._of._aged(partial)


Smoothed = tuple[float | None, Total]  # The standing value, and the mean of this interval.


class Ema(Reducer):
    """`decay * previous + (1 - decay) * this interval's mean`, starting at the first mean."""

    _standing = True

    def __init__(self, decay: float) -> None:
        self._decay = real_number("decay", decay, maximum=1)
        if self._decay == 1:
            raise ValueError("decay must be below 1, or no mean after the first would count.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._decay!r})"

    def empty(self) -> Smoothed:
        return None, _MEAN.empty()

    def partial(self, values: Array, weights: Array | None) -> Smoothed:
        return None, _MEAN.partial(values, weights)

    def merge(self, left: Smoothed, right: Smoothed) -> Smoothed:
        return right[0] if left[0] is None else left[0], _MEAN.merge(left[1], right[1])

    def result(self, partial: Smoothed) -> float:
        value, _ = self._carried(partial)
        return math.nan if value is None else value

    def _carried(self, partial: Smoothed) -> Smoothed:
        value, (total, weight) = partial
        if weight and value is not None and self._decay:
            value = self._decay * value + (1 - self._decay) * (total / weight)
        elif weight:
            value = total / weight
        return value, _MEAN.empty()


class Rate(Reducer):
    """The sum for each second of the interval, by the longest rank's. NaN if no time passed."""

    _standing = True

    def empty(self) -> Any:
        return _SUM.empty()

    def partial(self, values: Array, weights: Array | None) -> Any:
        return _SUM.partial(values, weights)

    def merge(self, left: Any, right: Any) -> Any:
        return _SUM.merge(left, right)

    def result(self, partial: Any) -> float:
        """Return the sum, which the `Metrics` that keeps the time then divides."""
        return as_float(partial)

    def _result_after(self, partial: Any, seconds: float) -> float:
        return self.result(partial) / seconds if seconds > 0 else math.nan
