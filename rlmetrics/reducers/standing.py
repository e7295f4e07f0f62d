"""Reducers that take another one across intervals or over time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlmetrics._base.arrays import Array, as_float
from rlmetrics._base.checks import real_number
from rlmetrics._base.records import record
from rlmetrics.reducers.base import Reducer, Traits, built_in
from rlmetrics.reducers.basic import Mean, Sum, Total
from rlmetrics.reducers.recent import check_inner

_MEAN, _SUM = Mean(), Sum()


@built_in("_of", "_form", "_ordered")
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

    def __init__(self, of: Reducer = _SUM) -> None:
        check_inner(of)
        self._of = of

    def __repr__(self) -> str:
        return f"{type(self).__name__}(of={self._of!r})"

    def empty(self) -> Any:
        return self._of.empty()

    def partial(self, values: Array, weights: Array | None) -> Any:
        return self._of.partial(values, weights)

    def merge(self, left: Any, right: Any) -> Any:
        return self._of.merge(left, right)

    def result(self, partial: Any) -> Any:
        return self._of.result(partial)

    @property
    def _traits(self) -> Traits:
        return self._of._traits._replace(standing=True)

    def _is_built_in(self) -> bool:
        return super()._is_built_in() and self._of._is_built_in()

    def _partial_at(self, values: Array, weights: Array | None, steps: Array) -> Any:
        return self._of._partial_at(values, weights, steps)

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        return self._of._merge_many(partials)

    def _stamped(self, partial: Any, step: int) -> Any:
        return self._of._stamped(partial, step)

    def _renamed(self, partial: Any, old: int, new: int) -> Any:
        return self._of._renamed(partial, old, new)

    def _carried(self, partial: Any) -> Any:
        # A standing `of` is a sum, which would start again at 0.
        return partial if self._of._traits.standing else self._of._carried(partial)


@record
class Smoothed(NamedTuple):
    previous: float | None
    interval: Total


@built_in("_decay")
class Ema(Reducer):
    """`decay * previous + (1 - decay) * this interval's mean`, starting at the first mean.

    >>> from rlmetrics import Metrics
    >>> metrics = Metrics({"loss": Ema(0.75)})
    >>> for loss in (8, 4):
    ...     metrics.add({"loss": loss})
    ...     metrics.reduce()
    {'loss': 8.0}
    {'loss': 7.0}
    """

    _traits = Traits(standing=True)

    def __init__(self, decay: float) -> None:
        self._decay = real_number("decay", decay, maximum=1)
        if self._decay == 1:
            raise ValueError("decay must be below 1, or no mean after the first would count.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._decay!r})"

    def empty(self) -> Any:
        return Smoothed(None, _MEAN.empty())

    def partial(self, values: Array, weights: Array | None) -> Any:
        return Smoothed(None, _MEAN.partial(values, weights))

    def merge(self, left: Any, right: Any) -> Any:
        left, right = Smoothed(*left), Smoothed(*right)
        previous = right.previous if left.previous is None else left.previous
        return Smoothed(previous, _MEAN.merge(left.interval, right.interval))

    def result(self, partial: Any) -> float:
        value = self._carried(partial).previous
        return math.nan if value is None else value

    def _carried(self, partial: Any) -> Smoothed:
        value, (total, weight) = partial
        if weight and value is not None and self._decay:
            value = self._decay * value + (1 - self._decay) * (total / weight)
        elif weight:
            value = total / weight
        return Smoothed(value, _MEAN.empty())


@built_in()
class Rate(Reducer):
    """The sum divided by the seconds of the longest rank's interval. NaN if no time passed.

    >>> from rlmetrics import Metrics
    >>> now = 0
    >>> metrics = Metrics({"frames": Rate()}, clock=lambda: now)
    >>> metrics.add({"frames": 600})
    >>> now = 2
    >>> metrics.reduce()
    {'frames': 300.0}
    """

    _traits = Traits(standing=True)

    def empty(self) -> Any:
        return _SUM.empty()

    def partial(self, values: Array, weights: Array | None) -> Any:
        return _SUM.partial(values, weights)

    def merge(self, left: Any, right: Any) -> Any:
        return _SUM.merge(left, right)

    def result(self, partial: Any) -> float:
        """Return the sum, which the `Metrics` that keeps the time then divides."""
        return as_float(partial)

    def _carried(self, partial: Any) -> Any:
        return self.empty()

    def _result_after(self, partial: Any, seconds: float) -> float:
        return self.result(partial) / seconds if seconds > 0 else math.nan
