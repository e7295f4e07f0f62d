"""Reducers that reach across intervals, or that divide by time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rlmetrics._base.arrays import Array, Shape, as_float
from rlmetrics._base.checks import real_number
from rlmetrics.reducers.base import Reducer, Traits, built_in
from rlmetrics.reducers.basic import Mean, Sum
from rlmetrics.reducers.recent import check_inner

_MEAN = Mean()
_SUM = Sum()


@built_in("_of", "_form", "_ordered")  # Only pickles of earlier releases have the last two.
class Lifetime(Reducer):
    """Another reducer over everything since the start.

    Args:
        of: What to make of the values. It cannot be `Window`, `Lifetime`, `Ema`, `Rate` or
            `PerWorker`.

    >>> from rlmetrics import Metrics
    >>> metrics = Metrics({"steps": Lifetime()})
    >>> for steps in (100, 50):
    ...     metrics.add({"steps": steps})
    ...     metrics.reduce()
    {'steps': 100}
    {'steps': 150}
    """

    def __init__(self, of: Reducer = _SUM) -> None:
        check_inner("of", of)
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
        return self._of._traits._replace(carried=True)

    def _is_built_in(self) -> bool:
        return super()._is_built_in() and self._of._is_built_in()

    def _partial_at_steps(self, values: Array, weights: Array | None, steps: Array) -> Any:
        return self._of._partial_at_steps(values, weights, steps)

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        return self._of._merge_many(partials)

    def _at_step(self, partial: Any, step: int) -> Any:
        return self._of._at_step(partial, step)

    def _with_worker(self, partial: Any, old: int, new: int) -> Any:
        return self._of._with_worker(partial, old, new)

    def _row_shape(self, partial: Any) -> Shape | None:
        return self._of._row_shape(partial)

    def _carried(self, partial: Any) -> Any:
        if isinstance(self._of, Sum):  # By itself, a sum would start again at 0.
            return partial
        return self._of._carried(partial)


@built_in("_decay")
class Ema(Reducer):
    """`decay * previous + (1 - decay) * this interval's mean`, starting at the first mean.

    It moves once for each interval that has values. A result that is not finite is shown once,
    and the next interval goes on from the one before it.

    Args:
        decay: The weight of the previous result, from 0 to below 1.

    >>> from rlmetrics import Metrics
    >>> metrics = Metrics({"loss": Ema(0.75)})
    >>> for loss in (8, 4):
    ...     metrics.add({"loss": loss})
    ...     metrics.reduce()
    {'loss': 8.0}
    {'loss': 7.0}
    """

    _traits = Traits(carried=True)

    def __init__(self, decay: float) -> None:
        self._decay = real_number("decay", decay, maximum=1)
        if self._decay == 1:
            raise ValueError("decay must be below 1, or no mean after the first would count.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._decay!r})"

    # The partial is the last finite result, or None, and the partial of this interval's mean.

    def empty(self) -> Any:
        return None, _MEAN.empty()

    def partial(self, values: Array, weights: Array | None) -> Any:
        return None, _MEAN.partial(values, weights)

    def merge(self, left: Any, right: Any) -> Any:
        left_previous, left_mean = left
        right_previous, right_mean = right
        previous = right_previous if left_previous is None else left_previous
        return previous, _MEAN.merge(left_mean, right_mean)

    def result(self, partial: Any) -> float:
        value = self._smoothed(*partial)
        return math.nan if value is None else value

    def _carried(self, partial: Any) -> Any:
        previous, interval = partial
        value = _if_finite(self._smoothed(previous, interval))
        if value is None:
            value = _if_finite(previous)
        return value, _MEAN.empty()

    def _smoothed(self, previous: float | None, interval: tuple[float, float]) -> float | None:
        previous = _if_finite(previous)  # A state of an earlier release may hold any float.
        _, weight = interval
        if not weight:
            return previous
        mean: float = _MEAN.result(interval)
        if previous is None:
            return mean
        return self._decay * previous + (1 - self._decay) * mean


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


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

    _traits = Traits(carried=True)

    def empty(self) -> Any:
        return _SUM.empty()

    def partial(self, values: Array, weights: Array | None) -> Any:
        return _SUM.partial(values, weights)

    def merge(self, left: Any, right: Any) -> Any:
        return _SUM.merge(left, right)

    def result(self, partial: Any) -> float:
        """Return the sum, which the `Metrics` that keeps the time then divides.

        Args:
            partial: That of all values.

        >>> Rate().result(Rate().empty())
        0.0
        """
        return as_float(partial)

    def _carried(self, partial: Any) -> Any:
        return self.empty()

    def _result_after(self, partial: Any, seconds: float) -> float:
        return self.result(partial) / seconds if seconds > 0 else math.nan
