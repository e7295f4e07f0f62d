"""Reducers of one interval whose partial is a few numbers."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from rlmetrics._base import summary
from rlmetrics._base.arrays import Array, as_float, as_floats, as_python, check_row_shapes
from rlmetrics._base.checks import check_axis, whole_number
from rlmetrics._base.records import record
from rlmetrics.reducers.base import Form, Reducer, Traits, built_in


@record
class Total(NamedTuple):
    """Floats, or for `axis=0` arrays of them."""

    weighted_sum: Any
    weight: Any


@built_in("_form")
class Mean(Reducer):
    """The weighted mean. `axis=0` averages over the first axis and keeps the rest.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [[1, 10]]}, {"q": [[3, 30]]}], rules={"q": Mean(axis=0)})
    {'q': array([ 2., 20.])}
    """

    _form = Form.VALUES

    def __init__(self, axis: Literal[0] | None = None) -> None:
        check_axis(axis)
        self._form = Form.VALUES if axis is None else Form.ROWS

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'axis=0' if self._form is Form.ROWS else ''})"

    @property
    def _traits(self) -> Traits:
        return Traits(self._form)

    def empty(self) -> Any:
        return Total(0.0, 0.0)

    def partial(self, values: Array, weights: Array | None) -> Any:
        values = as_floats(values)
        with np.errstate(all="ignore"):
            if values.ndim > 1:
                present = values == values
                weights = present * (1.0 if weights is None else weights)
                return Total(np.where(present, values * weights, 0.0).sum(0), weights.sum(0))
            if weights is None:
                return Total(float(np.add.reduce(values)), float(len(values)))
            return Total(float(np.add.reduce(values * weights)), float(np.add.reduce(weights)))

    def merge(self, left: Any, right: Any) -> Any:
        (left_sum, left_weight), (right_sum, right_weight) = left, right
        if type(left_weight) is float and type(right_weight) is float:
            return Total(left_sum + right_sum, left_weight + right_weight)
        for weight, other in ((left_weight, right), (right_weight, left)):
            if type(weight) is float and not weight:
                return other
        check_row_shapes(np.shape(left_weight), np.shape(right_weight))
        with np.errstate(all="ignore"):
            return Total(left_sum + right_sum, left_weight + right_weight)

    def result(self, partial: Any) -> Any:
        weighted_sum, weight = partial
        if type(weight) is float:
            return weighted_sum / weight if weight else math.nan
        with np.errstate(all="ignore"):
            return weighted_sum / weight


class _Extreme(Reducer):
    """The partial is the extreme so far, or None."""

    _pick: Callable[..., Any]
    _scan: np.ufunc

    def empty(self) -> Any:
        return None

    def partial(self, values: Array, weights: Array | None) -> Any:
        return as_python(self._scan.reduce(values))

    def merge(self, left: Any, right: Any) -> Any:
        if left is None or right is None:
            return right if left is None else left
        return summary.extreme(self._pick, left, right)

    def result(self, partial: Any) -> Any:
        return math.nan if partial is None else partial


@built_in()
class Min(_Extreme):
    """The smallest value. Integers stay exact.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [4, 2]}, {"q": 7}], rules={"q": Min()})
    {'q': 2}
    """

    _pick, _scan = min, np.minimum


@built_in()
class Max(_Extreme):
    """The largest value. Integers stay exact.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [4, 2]}, {"q": 7}], rules={"q": Max()})
    {'q': 7}
    """

    _pick, _scan = max, np.maximum


@built_in()
class Sum(Reducer):
    """The unweighted sum, which is 0 in an interval with no values. Integers stay exact.

    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"q": [4, 2]}, {"q": 7}], rules={"q": Sum()})
    {'q': 13}
    """

    _traits = Traits(standing=True)

    def empty(self) -> Any:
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

    def _carried(self, partial: Any) -> Any:
        return self.empty()


@built_in("_ddof")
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

    def empty(self) -> Any:
        return summary.EMPTY

    def partial(self, values: Array, weights: Array | None) -> Any:
        return summary.of_values(values, weights)

    def merge(self, left: Any, right: Any) -> Any:
        return summary.merge(left, right)

    def result(self, partial: Any) -> dict[str, Any]:
        pooled = summary.Summary(*partial)
        mean, std = summary.mean(pooled), math.sqrt(summary.variance(pooled, self._ddof))
        return {
            "mean": mean,
            "std": std,
            "min": pooled.low,
            "max": pooled.high,
            "count": pooled.size,
        }
