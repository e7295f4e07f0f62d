"""NaN-safe moments that merge across shards and ranks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from rlmetrics._base import summary
from rlmetrics._base.adapter import slices_of
from rlmetrics._base.arrays import (
    Array,
    ArrayLike,
    Shape,
    Values,
    as_array,
    as_floats,
    framework_of,
)
from rlmetrics._base.checks import (
    as_list,
    check_axis,
    describe,
    in_context,
    real_number,
    whole_number,
)
from rlmetrics._base.shards import LocalShards, check_weight_fits, locate, read_own_values
from rlmetrics._base.summary import Field, Summary
from rlmetrics._base.weights import Weight, check_weight, spread
from rlmetrics.comm.collective import exchange, flatten_lists
from rlmetrics.comm.protocol import Communicator, resolve

_Number = TypeVar("_Number", int, float)
_Id = int | str  # That of a group.

# What pickles and states hold of a `Moments`: its summary, how many values it saw, and its shape.
_Parts = tuple[tuple[Field, ...], int, Shape]


class Moments:
    """The count, mean, variance and extrema of some values, without the values. Immutable.

    `Moments.of` summarises values, and `Moments()` is empty and merges with moments of any shape.
    Results are Python numbers, or with `axis=0` new arrays in the shape of one row. `var` and
    `std` have `ddof=0` by default, as in numpy, whereas `nanmoments` has 1.

    >>> pooled = Moments.of([1, 2, float("nan")]).merge(Moments.of([6]))
    >>> pooled.count, pooled.nans, pooled.mean, pooled.var(ddof=1)
    (3, 1, 3.0, 7.0)
    """

    __slots__ = ("_seen", "_shape", "_summary")

    def __init__(self) -> None:
        self._summary = summary.EMPTY  # With a shape, it has a column for each feature.
        self._seen = 0  # Values for each feature, NaN included.
        self._shape: Shape = ()

    @classmethod
    def _from_parts(cls, fields: tuple[Field, ...], seen: int, shape: Shape) -> Moments:
        """Undo `_parts`. Stored pickles call this by name."""
        moments = cls.__new__(cls)
        moments._summary = Summary(*fields)
        moments._seen = seen
        moments._shape = shape
        return moments

    def _parts(self) -> _Parts:
        return tuple(self._summary), self._seen, self._shape

    @classmethod
    def of(cls, values: Values, *, axis: Literal[0] | None = None) -> Moments:
        """Summarise `values`, skipping NaN. It does not communicate.

        Args:
            values: Numbers of any shape. There may be none. A global array is read whole, so
                `allreduce` would count it once for each rank, where `nanmoments` counts it once.
            axis: None pools all elements. With 0, `values` has the shape (rows, ...), and each
                feature of a row gets its own moments, in float64.

        Returns:
            New moments, which keep no reference to `values`.

        >>> Moments.of([[1, 10], [3, 30]], axis=0).mean.tolist()
        [2.0, 20.0]
        """
        check_axis(axis)
        array = as_array("values", values)
        if axis is not None and not array.ndim:
            raise ValueError("values must have a first axis for axis=0, got a single number.")
        if axis is None or array.ndim == 1:  # Rows that are single numbers have no features.
            return cls._from_parts(summary.summarise(array), array.size, ())
        row_shape = array.shape[1:]
        rows = array.reshape(len(array), math.prod(row_shape))
        return cls._from_parts(summary.summarise_columns(rows), len(rows), row_shape)

    def _shaped(self, field: _Number | Array) -> _Number | Array:
        """A field of the summary as users get it: a number, or a new array shaped as a row."""
        if isinstance(field, np.ndarray):
            return field.reshape(self._shape).copy()
        return field

    @property
    def count(self) -> int | Array:
        """How many values there were, NaN aside."""
        return self._shaped(self._summary.size)

    @property
    def nans(self) -> int | Array:
        """How many NaN were skipped."""
        return self._shaped(self._seen - self._summary.size)

    @property
    def mean(self) -> float | Array:
        """The mean, or NaN with no values."""
        return self._shaped(summary.mean(self._summary))

    @property
    def min(self) -> float | Array:
        """The smallest value, or NaN with none. Of integers, and with no features, it is an int."""
        return self._shaped(self._summary.low)

    @property
    def max(self) -> float | Array:
        """The largest value, or NaN with none. Of integers, and with no features, it is an int."""
        return self._shaped(self._summary.high)

    def var(self, ddof: int = 0) -> float | Array:
        """Return the variance.

        Args:
            ddof: The sum of squared deviations is divided by `count - ddof`.

        Returns:
            The variance, or NaN where `count <= ddof` or a value is infinite.

        >>> Moments.of([1, 3]).var(), Moments.of([1, 3]).var(ddof=1)
        (1.0, 2.0)
        """
        ddof = whole_number("ddof", ddof, minimum=0)
        return self._shaped(summary.variance(self._summary, ddof))

    def std(self, ddof: int = 0) -> float | Array:
        """Return the standard deviation.

        Args:
            ddof: As for `var`. Pass 1 for the deviation that `nanmoments` and `torch.std` give.

        Returns:
            The square root of `var(ddof)`.

        >>> Moments.of([1, 2, 3]).std(ddof=1)
        1.0
        """
        variance = self.var(ddof)
        if isinstance(variance, np.ndarray):
            return np.sqrt(variance)
        return math.sqrt(variance)

    def merge(self, other: Moments) -> Moments:
        """Return the moments of both sets of values together.

        Args:
            other: Moments of the same shape, or empty ones.

        Returns:
            The moments of both. Neither of the two changes.

        >>> Moments.of([1, 1, 1]).merge(Moments.of([5])).mean
        2.0
        """
        if not isinstance(other, Moments):
            raise TypeError(f"other must be Moments, got {describe(other)}. Use Moments.of.")
        if other._adds_nothing_to(self):
            return self
        if self._adds_nothing_to(other):
            return self._from_parts(*other._parts())
        if self._shape != other._shape:
            raise ValueError(
                f"Moments of shape {other._shape} cannot merge with ones of shape {self._shape}."
            )
        merge = summary.merge_columns if self._shape else summary.merge
        merged = merge(self._summary, other._summary)
        return self._from_parts(merged, self._seen + other._seen, self._shape)

    def _adds_nothing_to(self, other: Moments) -> bool:
        """Empty moments of another shape do not pass, so that `merge` refuses them."""
        return self._seen == 0 and self._shape in ((), other._shape)

    def allreduce(self, comm: Communicator | None) -> Moments:
        """Return the moments of all ranks together. Collective: one allgather.

        Args:
            comm: The ranks to pool over. None means this process alone.

        Returns:
            Equal moments on every rank.

        >>> from rlmetrics.testing import run_ranks
        >>> shards = [[1, 1, 1], [5]]
        >>> run_ranks(lambda comm: Moments.of(shards[comm.rank]).allreduce(comm).mean, 2)
        [2.0, 2.0]
        """
        pooled = Moments()
        for rank, moments in enumerate(exchange(comm, "Moments.allreduce", lambda: self)):
            try:
                pooled = pooled.merge(moments)
            except ValueError as error:
                raise in_context(f"On rank {rank}", error) from None
        return pooled

    def __reduce__(self) -> tuple[Callable[..., Moments], _Parts]:
        return self._from_parts, self._parts()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Moments):
            return NotImplemented
        if self._seen != other._seen or self._shape != other._shape:
            return False
        return all(map(_fields_equal, self._summary, other._summary))

    def __hash__(self) -> int:
        return hash((self._seen, self._shape))

    def __repr__(self) -> str:
        return f"Moments(count={self.count!r}, mean={self.mean!r}, std={self.std()!r})"


def _fields_equal(left: Field, right: Field) -> bool:
    both_nan = (left != left) & (right != right)  # `np.isnan` refuses ints beyond 64 bits.
    return bool(np.all((left == right) | both_nan))


class NanMoments(NamedTuple):
    """What `nanmoments` returns.

    Attributes:
        n: How many values there were, without NaN and those of weight 0. It is no sum of weights.
        mean: Their mean, or NaN if there were none.
        std: Their standard deviation, or NaN unless their weights add up to more than `ddof`.

    >>> n, mean, std = nanmoments([1, 2, 3])
    >>> n, mean, std
    (3, 2.0, 1.0)
    """

    n: int
    mean: float
    std: float


def nanmean(
    values: Values, comm: Communicator | None = None, *, weight: Values | None = None
) -> float:
    """Return the mean of all ranks' values, skipping NaN. Collective: one allgather.

    Args:
        values: This rank's numbers, of any shape. There may be none. A global array counts once.
        comm: The ranks to pool over. None means this process alone.
        weight: A mask or a weight for each element, with as many axes as `values` and
            broadcast to it; or one number, which the elements share. Weights are finite and not
            negative. A value of weight 0 is left out, even if it is infinite.

    Returns:
        The same float on every rank, or NaN if no rank has a value.

    >>> nanmean([1, float("nan"), 4])
    2.5
    >>> nanmean([[1, 9], [3, 5]], weight=[[1, 0], [1, 1]])
    3.0
    """
    ranks = exchange(comm, "nanmean", lambda: _summarise_own(values, weight, comm))
    return float(summary.mean(functools.reduce(summary.merge, ranks)))


def nanmoments(
    values: Values,
    comm: Communicator | None = None,
    *,
    ddof: int = 1,
    weight: Values | None = None,
) -> NanMoments:
    """Return `(n, mean, std)` of all ranks' values, skipping NaN. Collective: one allgather.

    Args:
        values: This rank's numbers, of any shape. There may be none. A global array counts once.
        comm: The ranks to pool over. None means this process alone.
        ddof: The variance divides by the total weight less this. The default is 1, as in torch,
            whereas `Moments`, `Stats`, `standardize` and numpy have 0.
        weight: A mask or weights, as for `nanmean`. Weights are frequencies, so `std` is NaN
            until they add up to more than `ddof`. For weights that add up to 1, pass `ddof=0`.

    Returns:
        The same Python numbers on every rank: the count, mean and deviation of `Stats(ddof)`.

    >>> nanmoments([1, 2, 3, 99], weight=[True, True, True, False])
    NanMoments(n=3, mean=2.0, std=1.0)
    """

    def prepare() -> Summary:
        nonlocal ddof
        ddof = whole_number("ddof", ddof, minimum=0)
        return _summarise_own(values, weight, comm)

    pooled = functools.reduce(summary.merge, exchange(comm, "nanmoments", prepare))
    return NanMoments(pooled.size, summary.mean(pooled), math.sqrt(summary.variance(pooled, ddof)))


def standardize(
    values: Values,
    comm: Communicator | None = None,
    *,
    center: bool = True,
    eps: float = 1e-8,
    ddof: int = 0,
    weight: Values | None = None,
    groups: Iterable[int | str] | ArrayLike | None = None,
) -> Array:
    """Return `(values - mean) / max(std, eps)`, by all ranks' moments. Collective: one allgather.

    Args:
        values: This rank's numbers, of any shape. There may be none. A global array counts once,
            but this process must hold all of it; otherwise pass this rank's own shard.
        comm: The ranks to pool over. None means this process alone.
        center: False only divides.
        eps: The least that is divided by.
        ddof: The variance divides by the total weight less this. The default is 0, as in numpy,
            whereas `nanmoments` and torch have 1.
        weight: A mask or weights, as for `nanmean`. Weights are frequencies, so there is no
            deviation until they add up to more than `ddof`. It is then taken as 0 if all values
            are equal, as a single one is.
        groups: An int or a string for each row of `values`, such as its prompt's id. A row is then
            scaled by the moments of its group, over all ranks. A rank with no rows passes `[]`.

    Returns:
        A new float64 numpy array in the shape of `values`, even for a tensor. It is 0 where the
        weight is 0, whatever the value, and elsewhere NaN stays NaN. To stay on a device, take
        `nanmoments` and do the arithmetic there.

    Raises:
        ValueError: On all ranks, if the values, or those of a group, differ and weigh no more than
            `ddof` together, or if their variance overflows float64.

    >>> standardize([1, 3]).tolist()
    [-1.0, 1.0]
    >>> standardize([1, 2, 3, float("inf")], ddof=1, weight=[1, 1, 1, 0]).tolist()
    [-1.0, 0.0, 1.0, 0.0]
    >>> standardize([1, 10, 3, 30], groups=["a", "b", "a", "b"]).tolist()
    [-1.0, -1.0, 1.0, 1.0]
    """
    array: Array
    checked_weight: Weight
    row_groups: Array  # For each row, the number of its group among those of this rank.

    # Whatever can fail on one rank alone is done in here, so that all ranks raise together.
    def prepare() -> tuple[Summary, list[_Id]]:
        nonlocal array, checked_weight, row_groups, eps, ddof
        eps = real_number("eps", eps)
        ddof = whole_number("ddof", ddof, minimum=0)
        array, checked_weight, own_weight = _read_whole(values, weight, comm)
        if groups is None:
            return summary.summarise(array, own_weight), []
        ids, row_groups = _numbered(_read_ids(groups, array.shape))
        return _summarise_groups(array, own_weight, row_groups, len(ids)), ids

    call = "standardize" if groups is None else "standardize with groups"
    summaries, ids_by_rank = zip(*exchange(comm, call, prepare))
    std: Field
    if groups is None:
        pooled = functools.reduce(summary.merge, summaries)
        mean = summary.mean(pooled)
        std = _deviation(pooled, ddof, "all values")
    else:
        ids, columns = _numbered(flatten_lists(ids_by_rank))
        pooled = summary.of_groups(Summary._make(np.hstack(summaries)), columns, len(ids))
        # In `columns`, this rank's groups come after those of the ranks before it.
        own_start = sum(map(len, ids_by_rank[: resolve(comm).rank]))
        row_columns = columns[own_start + row_groups]
        mean = summary.mean(pooled)[row_columns]
        std = _group_deviations(pooled, ddof, ids)[row_columns]
    with np.errstate(all="ignore"):
        # Transposed, the rows lie along the last axis, where an entry for each row broadcasts.
        centred = array.T - mean if center else array.T
        scaled = np.asarray(centred / np.maximum(std, eps)).T
    if checked_weight is not None:
        scaled[spread(checked_weight, scaled) == 0] = 0.0
    return scaled


def _read_whole(
    values: Values, weight: Values | None, comm: Communicator | None
) -> tuple[Array, Weight, Weight]:
    """All the values, their weight, and that weight with 0 for the shards of other ranks."""
    located = locate("values", values, resolve(comm))
    # `located` lacks those shards, so then all of `values` is read anew.
    array = as_floats(as_array("values", values if isinstance(located, LocalShards) else located))
    checked = None if weight is None else check_weight(weight)
    check_weight_fits("values", array, checked)
    if not isinstance(located, LocalShards):
        return array, checked, checked
    is_own = np.zeros(array.shape, bool)
    for shard in located.shards:
        is_own[slices_of(shard.region)] = True
    return array, checked, check_weight(is_own * _weights_of(array, checked))


def _weights_of(array: Array, weight: Weight) -> Array:
    return np.ones(array.shape, bool) if weight is None else spread(weight, array)


def _read_ids(groups: Any, shape: Shape) -> list[_Id]:
    if framework_of(type(groups)):
        groups = as_array("groups", groups)
    ids = as_list("groups", groups.tolist() if hasattr(groups, "tolist") else groups)
    for cls in set(map(type, ids)):
        if cls is bool or not issubclass(cls, int | str | np.integer):
            raise TypeError(
                f"groups must hold ints or strings, got a {cls.__name__} among them. Pass a flat "
                "list, or one array or tensor."
            )
    if shape[:1] != (len(ids),):
        raise ValueError(
            f"groups must have an id for each row of values, got {len(ids)} for the shape {shape}."
        )
    return ids


def _numbered(ids: list[_Id]) -> tuple[list[_Id], Array]:
    """The distinct ids, and the place of each id among them. `np.unique` would merge 1 with "1"."""
    place_of = dict(zip(dict.fromkeys(ids), itertools.count()))
    return list(place_of), np.fromiter(map(place_of.get, ids), int)


def _summarise_groups(array: Array, weight: Weight, row_groups: Array, count: int) -> Summary:
    weights = _weights_of(array, weight)
    counted = np.nonzero((weights > 0) & ~np.isnan(array))
    values = array[counted]
    each_value = Summary(
        size=np.ones(len(values)),
        weight=as_floats(weights[counted]),
        centre=values,
        offset=0.0,
        squares=0.0,
        low=values,
        high=values,
    )
    return summary.of_groups(each_value, row_groups[counted[0]], count)


def _deviation(pooled: Summary, ddof: int, which: str) -> float:
    """What `standardize` divides by. Errors call the values `which`."""
    if not summary.outweighs(pooled, ddof):
        if pooled.low < pooled.high:
            raise ValueError(
                f"standardize has no deviation to divide by: the weights of {which} add up to "
                f"{pooled.weight:g}, which is not above ddof={ddof}. A weight is how often its "
                "value counts, so pass ddof=0, or scale the weights up."
            )
        return 0.0
    variance = summary.variance(pooled, ddof)
    if summary.is_finite(pooled) and not math.isfinite(variance):
        raise ValueError(
            f"standardize has no deviation to divide by: the variance of {which} overflows "
            "float64. Scale the values or the weights down."
        )
    return math.sqrt(variance)


def _group_deviations(pooled: Summary, ddof: int, ids: list[_Id]) -> Array:
    """The `_deviation` of each column. Only those with no finite variance are looked at singly."""
    deviations: Array = np.sqrt(summary.variance(pooled, ddof))
    for column in np.flatnonzero(~np.isfinite(deviations)):
        group = Summary._make([field.item(column) for field in pooled])
        deviations[column] = _deviation(group, ddof, f"the group {ids[column]!r}")
    return deviations


def _summarise_own(values: Values, weight: Values | None, comm: Communicator | None) -> Summary:
    array, checked_weight = read_own_values("values", values, weight, resolve(comm))
    return summary.summarise(array, checked_weight)
