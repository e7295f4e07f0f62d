"""Reducers of one interval whose partial is a few numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from rlmetrics._base import summary
from rlmetrics._base.arrays import Array, Shape, as_float, as_floats, as_python, check_row_shapes
from rlmetrics._base.checks import check_axis, whole_number
from rlmetrics.reducers.base import Form, Reducer, Traits, built_in

_FEW = 64  # Up to this many integers, Python adds them up sooner than numpy finds their range.


@built_in("_form")
class Mean(Reducer):
    """The weighted mean, or NaN with no values. This is the rule for most keys.

    Args:
        axis: None averages all elements. 0 averages over the first axis, so that arrays of shape
            (n, *rest) give one of shape `rest`.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [[1, 10]]}, {"q": [[3, 30]]}], rules={"q": Mean(axis=0)})
    {'q': array([ 2., 20.])}
    """

    _form = Form.VALUES

    def __init__(self, axis: Literal[0] | None = None) -> None:
        check_axis(axis)
        self._form = Form.VALUES if axis is None else Form.ROWS

    def __repr__(self) -> str:
        arguments = "axis=0" if self._form is Form.ROWS else ""
        return f"{type(self).__name__}({arguments})"

    @property
    def _traits(self) -> Traits:
        return Traits(self._form)

    # The partial is (weighted sum, weight): floats, or for `axis=0` arrays of them.

    def empty(self) -> Any:
        return 0.0, 0.0

    def partial(self, values: Array, weights: Array | None) -> Any:
        values = as_floats(values)
        with np.errstate(all="ignore"):
            if values.ndim > 1:
                is_present = ~np.isnan(values)
                weights = np.where(is_present, 1.0 if weights is None else weights, 0.0)
                return np.where(is_present, values * weights, 0.0).sum(axis=0), weights.sum(axis=0)
            if weights is None:
                return float(np.add.reduce(values)), float(len(values))
            return float(np.add.reduce(values * weights)), float(np.add.reduce(weights))

    def merge(self, left: Any, right: Any) -> Any:
        return self._merge_many([left, right])

    def result(self, partial: Any) -> Any:
        weighted_sum, weight = partial
        if type(weight) is float:
            return weighted_sum / weight if weight else math.nan
        with np.errstate(all="ignore"):
            return weighted_sum / weight

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        weighted_sums, weights = zip(*partials)
        if self._form is Form.VALUES:
            return sum(weighted_sums), sum(weights)
        shapes = [shape for shape in map(self._row_shape, partials) if shape is not None]
        for shape in shapes:
            check_row_shapes(shapes[0], shape)
        with np.errstate(all="ignore"):
            return sum(weighted_sums), sum(weights)

    def _row_shape(self, partial: Any) -> Shape | None:
        _, weight = partial
        return np.shape(weight) if np.ndim(weight) or weight else None


class _Extreme(Reducer):
    """The partial is the extreme so far, or None."""

    _of_two: Callable[..., Any]
    _of_array: np.ufunc

    def empty(self) -> Any:
        return None

    def partial(self, values: Array, weights: Array | None) -> Any:
        return as_python(self._of_array.reduce(values))

    def merge(self, left: Any, right: Any) -> Any:
        if left is None:
            return right
        if right is None:
            return left
        return summary.extreme(self._of_two, left, right)

    def result(self, partial: Any) -> Any:
        return math.nan if partial is None else partial


@built_in()
class Min(_Extreme):
    """The smallest value, or NaN with none. Integers stay exact.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [4, 2]}, {"q": 7}], rules={"q": Min()})
    {'q': 2}
    """

    _of_two = min
    _of_array = np.minimum


@built_in()
class Max(_Extreme):
    """The largest value, or NaN with none. Integers stay exact.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [4, 2]}, {"q": 7}], rules={"q": Max()})
    {'q': 7}
    """

    _of_two = max
    _of_array = np.maximum


@built_in()
class Sum(Reducer):
    """The unweighted sum. Integers stay exact.

    Its key is carried over for good, and gives 0 in an interval with no values.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [4, 2]}, {"q": 7}], rules={"q": Sum()})
    {'q': 13}
    """

    _traits = Traits(carried=True)

    def empty(self) -> Any:
        return 0

    def partial(self, values: Array, weights: Array | None) -> Any:
        if values.dtype.kind == "f":
            with np.errstate(all="ignore"):
                return float(np.add.reduce(values))
        if len(values) > _FEW and _sum_fits_int64(values):
            return int(values.sum())
        return sum(values.tolist())

    def merge(self, left: Any, right: Any) -> Any:
        if type(left) is type(right):
            return left + right
        return as_float(left) + as_float(right)

    def result(self, partial: Any) -> Any:
        return partial

    def _carried(self, partial: Any) -> Any:
        return self.empty()


def _sum_fits_int64(integers: Array) -> bool:
    largest_size = max(-int(integers.min()), int(integers.max()))
    return largest_size * len(integers) < 2**63


@built_in("_ddof")
class Stats(Reducer):
    """A dict of the mean, deviation, extrema and count.

    Weights are frequencies, so `std` is NaN until they add up to more than `ddof`. The count
    ignores them.

    Args:
        ddof: The variance divides by the total weight less this. The default is numpy's 0, where
            `nanmoments` has 1.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"r": 1}, {"r": 3}], rules={"r": Stats()})
    {'r': {'mean': 2.0, 'std': 1.0, 'min': 1, 'max': 3, 'count': 2}}
    """

    def __init__(self, ddof: int = 0) -> None:
        self._ddof = whole_number("ddof", ddof, minimum=0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(ddof={self._ddof})"

    def empty(self) -> Any:
        return tuple(summary.EMPTY)

    def partial(self, values: Array, weights: Array | None) -> Any:
        return tuple(summary.of_values(values, weights))

    def merge(self, left: Any, right: Any) -> Any:
        return tuple(summary.merge(summary.Summary(*left), summary.Summary(*right)))

    def result(self, partial: Any) -> dict[str, Any]:
        pooled = summary.Summary(*partial)
        return {
            "mean": summary.mean(pooled),
            "std": math.sqrt(summary.variance(pooled, self._ddof)),
            "min": pooled.low,
            "max": pooled.high,
            "count": pooled.size,
        }
