"""NaN-safe moments that merge across shards and ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from rlmetrics._base import scan, summary
from rlmetrics._base.arrays import BLOCK, Array, Values, as_array, as_floats
from rlmetrics._base.assembly import own_part
from rlmetrics._base.checks import check_axis, describe, in_context, real_number, whole_number
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve


class Moments:
    """The count, mean, variance and extrema of some values, without the values. Immutable.

    `Moments()` is empty, and merges with moments of any shape.

    >>> pooled = Moments.of([1, 2, float("nan")]).merge(Moments.of([6]))
    >>> pooled.count, pooled.nans, pooled.mean, pooled.var(ddof=1)
    (3, 1, 3.0, 7.0)
    """

    __slots__ = ("_seen", "_shape", "_summary")

    def __init__(self) -> None:
        self._summary = summary.EMPTY  # With features, its fields are flat arrays.
        self._seen = 0  # Values for each feature, NaN included.
        self._shape: tuple[int, ...] = ()

    @classmethod
    def _from_parts(cls, fields: tuple[Any, ...], seen: int, shape: tuple[int, ...]) -> "Moments":
        moments = cls.__new__(cls)
        moments._summary, moments._seen, moments._shape = summary.Summary(*fields), seen, shape
        return moments

    def _parts(self) -> tuple[tuple[Any, ...], int, tuple[int, ...]]:
        return tuple(self._summary), self._seen, self._shape

    @classmethod
    def of(cls, values: Values, *, axis: Literal[0] | None = None) -> "Moments":
        """Summarise all of `values`, or with `axis=0` each feature of a batch of rows."""
        check_axis(axis)
        array = as_array("values", values)
        if axis is not None and not array.ndim:
            raise ValueError("values must have a first axis for axis=0, got a single number.")
        if axis is None or array.ndim == 1:
            return cls._from_parts(scan.summarise(array), array.size, ())
        rows = array.reshape(len(array), math.prod(array.shape[1:]))
        # Wide rows still go 64 at a time, or the merges would cost more than the scan.
        stride = max(64, BLOCK // max(rows.shape[1], 1))
        summaries = (
            summary.of_columns(rows[start : start + stride])
            for start in range(0, max(len(rows), 1), stride)
        )
        merged = functools.reduce(summary.merge_columns, summaries)
        return cls._from_parts(merged, len(rows), array.shape[1:])

    def _shaped(self, field: Any) -> Any:
        return field.reshape(self._shape).copy() if self._shape else field

    @property
    def count(self) -> Any:
        """How many values there were, NaN aside."""
        return self._shaped(self._summary.size)

    @property
    def nans(self) -> Any:
        """How many NaN were skipped."""
        return self._shaped(self._seen - self._summary.size)

    @property
    def mean(self) -> Any:
        """The mean, or NaN with no values."""
        return self._shaped(summary.mean(self._summary))

    @property
    def min(self) -> Any:
        """The smallest value, or NaN with none."""
        return self._shaped(self._summary.low)

    @property
    def max(self) -> Any:
        """The largest value, or NaN with none."""
        return self._shaped(self._summary.high)

    def var(self, ddof: int = 0) -> Any:
        """The variance, or NaN when `count <= ddof`."""
        return self._shaped(summary.variance(self._summary, whole_number("ddof", ddof, minimum=0)))

    def std(self, ddof: int = 0) -> Any:
        """The standard deviation, or NaN when `count <= ddof`."""
        variance = self.var(ddof)
        return np.sqrt(variance) if self._shape else math.sqrt(variance)

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of values together."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be Moments, got {describe(other)}. Use Moments.of.")
        for blank, rest in ((other, self), (self, other)):
            if not blank._seen and blank._shape in ((), rest._shape):
                return self._from_parts(*rest._parts())
        if self._shape != other._shape:
            raise ValueError(
                f"Moments of shape {other._shape} cannot merge with ones of shape {self._shape}."
            )
        merge = summary.merge_columns if self._shape else summary.merge
        merged = merge(self._summary, other._summary)
        return self._from_parts(merged, self._seen + other._seen, self._shape)

    def allreduce(self, comm: Communicator | None) -> "Moments":
        """Return the moments of all ranks together. Collective: one allgather."""
        return _merge_ranks(exchange(comm, "Moments.allreduce", lambda: self))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_parts, self._parts()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Moments):
            return NotImplemented
        return (self._seen, self._shape) == (other._seen, other._shape) and all(
            np.all((a == b) | ((a != a) & (b != b))) for a, b in zip(self._summary, other._summary)
        )

    def __hash__(self) -> int:
        return hash((self._seen, self._shape))

    def __repr__(self) -> str:
        return f"Moments(count={self.count!r}, mean={self.mean!r}, std={self.std()!r})"


def _merge_ranks(ranks: Sequence[Moments]) -> Moments:
    pooled = Moments()
    for rank, moments in enumerate(ranks):
        try:
            pooled = pooled.merge(moments)
        except ValueError as error:
            raise in_context(f"On rank {rank}", error) from None
    return pooled


def _pooled(comm: Communicator | None, call: str, read: Callable[[], Any]) -> Moments:
    return _merge_ranks(exchange(comm, call, lambda: Moments.of(read())))


class NanMoments(NamedTuple):
    n: int
    mean: float
    std: float


def nanmean(values: Values, comm: Communicator | None = None) -> float:
    """Return the mean of all ranks' values, skipping NaN. Collective: one allgather.

    >>> nanmean([1, float("nan"), 4])
    2.5
    """
    return float(_pooled(comm, "nanmean", lambda: own_part("values", values, resolve(comm))).mean)


def nanmoments(values: Values, comm: Communicator | None = None, *, ddof: int = 1) -> NanMoments:
    """Return `(n, mean, std)` of all ranks' values, skipping NaN. Collective: one allgather.

    >>> n, mean, std = nanmoments([1, 2, 3])
    >>> n, mean, std
    (3, 2.0, 1.0)
    """

    def read() -> Any:
        whole_number("ddof", ddof, minimum=0)
        return own_part("values", values, resolve(comm))

    pooled = _pooled(comm, "nanmoments", read)
    return NanMoments(pooled.count, pooled.mean, pooled.std(ddof))


def standardize(
    values: Values, comm: Communicator | None = None, *, center: bool = True, eps: float = 1e-8
) -> Array:
    """Return `(values - mean) / max(std, eps)` in float64, by the moments of all ranks' values.

    `center=False` only divides. NaN stays NaN. Collective: one allgather.

    >>> standardize([1, 3]).tolist()
    [-1.0, 1.0]
    """
    array = np.empty(0)

    def read() -> Array:
        nonlocal array, eps
        eps = real_number("eps", eps)
        array = as_floats(as_array("values", values))
        return array

    pooled = _pooled(comm, "standardize", read)
    with np.errstate(all="ignore"):
        centred = array - pooled.mean if center else array
        return np.asarray(centred / np.maximum(pooled.std(), eps))
