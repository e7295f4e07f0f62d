"""The contract that every reducer keeps."""

import abc
import enum
import functools
import re
from collections.abc import Sequence, Set
from typing import Any

from rlmetrics._base.arrays import Array

# Steps travel as int64. The two lowest values sort before every step that a caller may give.
EARLIER_INTERVAL = -(2**63)
NO_STEP = EARLIER_INTERVAL + 1

# Marks the values that a `Metrics` took in itself, until `_signed` gives them its identity.
THIS_WORKER = 0


class Form(enum.Enum):
    """The form in which a reducer takes a leaf."""

    VALUES = enum.auto()  # Flat and widened, without NaN or masked values.
    ROWS = enum.auto()  # Float64 rows in which NaN marks what is missing or masked.
    RAW = enum.auto()  # Rows as they were given.


class Reducer(abc.ABC):
    """Turns the values under one key into a result, by way of partials that merge.

    Subclass it and write the four methods. None of them may change its arguments. Build partials
    from None, numbers, strings, tuples, lists, sets, dicts, numpy arrays and `Moments`, so that
    they can be saved. Two reducers count as the same if their `repr` is, which by default shows
    every attribute.

    >>> class Count(Reducer):
    ...     def empty(self): return 0
    ...     def partial(self, values, weights): return len(values)
    ...     def merge(self, left, right): return left + right
    ...     def result(self, partial): return partial
    >>> Count()
    Count()
    """

    @abc.abstractmethod
    def empty(self) -> Any:
        """Return the partial of no values: the identity of `merge`."""

    @abc.abstractmethod
    def partial(self, values: Array, weights: Array | None) -> Any:
        """Return the partial of a batch.

        `values` is flat, not empty and free of NaN: float64, or integers if all came as integers
        or bools. `weights` has one positive float for each, or is None if each weighs 1.
        """

    @abc.abstractmethod
    def merge(self, left: Any, right: Any) -> Any:
        """Return the partial of both. It must be associative; `left` came first."""

    @abc.abstractmethod
    def result(self, partial: Any) -> Any:
        """Return a number, a string, an array, or a dict of them."""

    def __repr__(self) -> str:
        settings = (
            f"{key}={sorted(map(repr, value)) if isinstance(value, Set) else value!r}"
            for key, value in vars(self).items()
            if key != "_built_in"
        )
        # An address or a set's order would make equal reducers look different in another process.
        return re.sub(r" at 0x[0-9a-fA-F]+", "", f"{type(self).__name__}({', '.join(settings)})")

    # What follows is for the built-in reducers that need order, time or a memory.

    _form = Form.VALUES
    _ordered = False  # The result depends on the order of the values.
    _standing = False  # The key outlives its interval, with the partial that `_carried` gives.

    @functools.cached_property
    def _built_in(self) -> bool:
        """Only then is it known that `partial` cannot fail and that shortcuts match `merge`."""
        return type(self).__module__.startswith("rlmetrics.reducers.")

    def _partial_at(self, values: Array, weights: Array | None, steps: Array | int) -> Any:
        """`partial`, told the step of each value or of them all."""
        return self.partial(values, weights)

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        """`merge` from left to right. A built-in may do it in one pass."""
        return functools.reduce(self.merge, partials)

    def _signed(self, partial: Any, worker: int) -> Any:
        """An ordered reducer's partial as it leaves `worker`."""
        return partial

    def _result_after(self, partial: Any, seconds: float) -> Any:
        """`result`, told how long the interval lasted."""
        return self.result(partial)

    def _aged(self, partial: Any) -> Any:
        """The partial with its values older than any that are still to come."""
        return partial

    def _carried(self, partial: Any) -> Any:
        """What a standing key takes into the next interval."""
        return self.empty()


def merge_all(reducer: Reducer, partials: Sequence[Any]) -> Any:
    """Merge one or more partials in order, by the reducer's shortcut if that can be trusted."""
    if len(partials) == 1:
        return partials[0]
    if len(partials) > 2 and reducer._built_in:
        return reducer._merge_many(partials)
    return functools.reduce(reducer.merge, partials)
