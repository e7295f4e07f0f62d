"""Reducers of one interval whose partial is a few numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlmetrics._base import summary
from rlmetrics._base.arrays import Array, as_float, as_floats, as_python, check_row_shapes
from rlmetrics._base.checks import check_axis, whole_number
from rlmetrics.reducers.base import Form, Reducer

Total = tuple[Any, Any]  # The weighted sum and the sum of the weights: floats, or arrays of them.


class Mean(Reducer):
    """The weighted mean. `axis=0` averages over the first axis and keeps the rest.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [[1, 10]]}, {"q": [[3, 30]]}], rules={"q": Mean(axis=0)})
    {'q': array([ 2., 20.])}
    """

    def __init__(self, axis: int | None = None) -> None:
        check_axis(axis)
        self._form = Form.VALUES if axis is None else Form.ROWS

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'axis=0' if self._form is Form.ROWS else ''})"

    def empty(self) -> Total:
        return 0.0, 0.0

    def partial(self, values: Array, weights: Array | None) -> Total:
        values = as_floats(values)
        with np.errstate(all="ignore"):
            if values.ndim > 1:
                present = values == values
                weights = present * (1.0 if weights is None else weights)
                return np.where(present, values * weights, 0.0).sum(axis=0), weights.sum(axis=0)
            if weights is None:
                return float(np.add.reduce(values)), float(len(values))
            return float(np.add.reduce(values * weights)), float(np.add.reduce(weights))

    def merge(self, left: Total, right: Total) -> Total:
        if type(left[1]) is float and type(right[1]) is float:
            return left[0] + right[0], left[1] + right[1]
        for blank, rest in ((left, right), (right, left)):
            if type(blank[1]) is float and not blank[1]:
                return rest
        check_row_shapes(np.shape(left[1]), np.shape(right[1]))
        with np.errstate(all="ignore"):
            return left[0] + right[0], left[1] + right[1]

    def result(self, partial: Total) -> Any:
        total, weight = partial
        if type(weight) is float:
            return total / weight if weight else math.nan
        with np.errstate(all="ignore"):
            return total / weight


class _Extreme(Reducer):
    """The partial is the extreme so far, or None."""

    _pick: Callable[..., Any]
    _scan: np.ufunc

    def empty(self) -> None:
        return None

    def partial(self, values: Array, weights: Array | None) -> Any:
        return as_python(self._scan.reduce(values))

    def merge(self, left: Any, right: Any) -> Any:
        if left is None or right is None:
            return right if left is None else left
        return summary.extreme(self._pick, left, right)

    def result(self, partial: Any) -> Any:
        return math.nan if partial is None else partial


class Min(_Extreme):
    """The smallest value. Integers stay exact."""

    _pick, _scan = min, np.minimum


class Max(_Extreme):
    """The largest value. Integers stay exact."""

    _pick, _scan = max, np.maximum


class Sum(Reducer):
    """The unweighted sum, which is 0 in an interval with no values. Integers stay exact."""

    _standing = True

    def empty(self) -> int:
        return 0

    def partial(self, values: Array, weights: Array | None) -> Any:
        if values.dtype.kind == "f":
            with np.errstate(all="ignore"):
                return float(np.add.reduce(values))
        if len(values) > 64 and max(-int(values.min()), int(values.max())) * len(values) < 2**63:
            return int(values.sum())
        return sum(values.tolist())

    def merge(self, left: Any, right: Any) -> Any:
        return left + right if type(left) is type(right) else as_float(left) + as_float(right)

    def result(self, partial: Any) -> Any:
        return partial


class Stats(Reducer):
    """The mean, deviation, extrema and count. Weights are frequencies; the count ignores them.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"r": 1}, {"r": 3}], rules={"r": Stats()})
    {'r': {'mean': 2.0, 'std': 1.0, 'min': 1, 'max': 3, 'count': 2}}
    """

    def __init__(self, ddof: int = 0) -> None:
        self._ddof = whole_number("ddof", ddof, minimum=0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(ddof={self._ddof})"

    def empty(self) -> summary.Summary:
        return summary.EMPTY

    def partial(self, values: Array, weights: Array | None) -> summary.Summary:
        return summary.of_values(values, weights)

    def merge(self, left: summary.Summary, right: summary.Summary) -> summary.Summary:
        return summary.merge(left, right)

    def result(self, partial: summary.Summary) -> dict[str, Any]:
        count, *_, low, high = partial
        mean, std = summary.mean(partial), math.sqrt(summary.variance(partial, self._ddof))
        return {"mean": mean, "std": std, "min": low, "max": high, "count": count}
