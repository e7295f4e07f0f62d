"""The contract that every reducer keeps."""

from __future__ import annotations

import abc
import enum
import functools
import re
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple, TypeVar

from rlmetrics._base.arrays import Array, Shape

T = TypeVar("T", bound=type)

# Steps travel as int64. The two lowest values sort before every step that a caller may give.
EARLIER_INTERVAL = -(2**63)
NO_STEP = EARLIER_INTERVAL + 1

# The numbers of workers, which saved states hold.
FIRST_RANK = 1  # In a collective call, the ranks are the workers from here on.
FIRST_ACTOR = 2**56  # A `Metrics` that is drained has a random number from here on.
THIS_WORKER = 0  # The values that a `Metrics` took in itself.
PAST = -1  # Those of earlier intervals, and the seconds of workers that are no longer told apart.
MERGED_BACK = -2  # Those that it drained and then merged back.


class Form(enum.Enum):
    """The form in which a reducer takes a leaf."""

    VALUES = enum.auto()  # Flat and widened, without NaN or masked values.
    ROWS = enum.auto()  # Float64 rows in which NaN marks what is missing or masked.
    RAW = enum.auto()  # Rows as they were given.


class Traits(NamedTuple):
    """What the rest of the package must know of a reducer."""

    form: Form = Form.VALUES
    keeps: float = 1  # How many values or rows a partial holds at most.
    labelled: bool = False  # Its partials may name the step and the worker of their values.
    picks: bool = False  # Its result is one of the values, so ints must not turn into floats.
    carried: bool = False  # Its key is carried over to the next interval.
    nests: bool = True  # False if no other reducer may apply it.


class Reducer(abc.ABC):
    """Turns the values under one key into a result, by way of partials that merge.

    Subclass it and write the four methods. None of them may change its arguments. Build partials
    from None, numbers, strings, tuples, lists, sets, dicts, numpy arrays and `Moments`, so that
    they can be saved. Two reducers count as the same if their `repr` is, which by default shows
    every attribute. `rlmetrics.testing.check_reducer` checks the laws.

    >>> class Count(Reducer):
    ...     def empty(self): return 0
    ...     def partial(self, values, weights): return len(values)
    ...     def merge(self, left, right): return left + right
    ...     def result(self, partial): return partial
    >>> from rlmetrics import reduce_towers
    >>> reduce_towers([{"r": [1, 5]}, {"r": 9}], rules={"r": Count()})
    {'r': 3}
    """

    @abc.abstractmethod
    def empty(self) -> Any:
        """Return the partial of no values, which changes nothing in a `merge`.

        >>> from rlmetrics import Sum
        >>> Sum().empty()
        0
        """

    @abc.abstractmethod
    def partial(self, values: Array, weights: Array | None) -> Any:
        """Return the partial of a batch of values.

        Args:
            values: Of shape (n,) with n > 0, and free of NaN. They are float64, or integers if all
                came as integers or bools.
            weights: A positive float for each value, or None if each weighs 1.

        >>> import numpy as np
        >>> from rlmetrics import Sum
        >>> Sum().partial(np.array([1, 2]), None)
        3
        """

    @abc.abstractmethod
    def merge(self, left: Any, right: Any) -> Any:
        """Return the partial of the values of both partials. It must be associative.

        Args:
            left: The partial of the values that came first.
            right: That of the later ones.

        >>> from rlmetrics import Sum
        >>> Sum().merge(3, 4)
        7
        """

    @abc.abstractmethod
    def result(self, partial: Any) -> Any:
        """Return what is logged: a number, a string, an array, or a dict of them.

        Args:
            partial: That of all values, which may be `empty()`.

        >>> from rlmetrics import Max
        >>> Max().result(Max().empty())
        nan
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(_attributes(self))})"

    # The package's own hooks, with defaults that suit a user's reducer. `_partial_at_steps` and
    # `_merge_many` are used only for a class that `built_in` marks, and so never bypass an
    # override. The others call the four public methods, or relabel what those gave.

    @property
    def _traits(self) -> Traits:
        return Traits()

    def _is_built_in(self) -> bool:
        """Whether it is ours, so that `partial` and `merge` cannot fail and may be put off."""
        return type(self) in _BUILT_IN

    def _partial_at_steps(self, values: Array, weights: Array | None, steps: Array) -> Any:
        """A shortcut for the values of many calls, each with its own step."""
        return self.partial(values, weights)

    def _merge_many(self, partials: Sequence[Any]) -> Any:
        """A shortcut for `merge` from left to right."""
        return functools.reduce(self.merge, partials)

    def _at_step(self, partial: Any, step: int) -> Any:
        """What `partial` gave, with the step of its call."""
        return partial

    def _with_worker(self, partial: Any, old: int, new: int) -> Any:
        """The partial with worker `old`'s values as the latest of worker `new`."""
        return partial

    def _carried(self, partial: Any) -> Any:
        """The partial as the next interval sees it."""
        return partial

    def _row_shape(self, partial: Any) -> Shape | None:
        """The shape that rows must have to merge with `partial`, or None if any will do."""
        return None

    def _kept_count(self, partial: Any) -> int:
        """How many values each merge with `partial` has to copy, if that can be many."""
        return 0

    def _result_after(self, partial: Any, seconds: float) -> Any:
        """`result`, told how long the interval lasted."""
        return self.result(partial)


_BUILT_IN: dict[type, tuple[str, ...]] = {}  # Each class with what it gave `built_in`.


def built_in(*shown: str) -> Callable[[T], T]:
    """Mark a class as ours. `shown` are the attributes that its own `__repr__` accounts for."""

    def mark(cls: T) -> T:
        _BUILT_IN[cls] = shown
        return cls

    return mark


def _attributes(reducer: Reducer, skip: Sequence[str] = ()) -> Iterator[str]:
    """Each attribute as `name=value`, in words that are the same in every process."""
    for name, value in vars(reducer).items():
        if name in skip or name == "_built_in":  # The oldest pickles carry that one.
            continue
        shown = sorted(map(repr, value)) if isinstance(value, Set) else value
        yield re.sub(r" at 0x[0-9a-fA-F]+", "", f"{name}={shown!r}")


def hidden_settings(reducer: Reducer) -> Iterator[str]:
    """Yield the attributes of a subclass that the `repr` of a built-in reducer leaves out."""
    repr_owner = next(cls for cls in type(reducer).__mro__ if "__repr__" in vars(cls))
    if repr_owner in _BUILT_IN:
        yield from _attributes(reducer, skip=_BUILT_IN[repr_owner])
    if repr_owner in _BUILT_IN or repr_owner is Reducer:
        for value in vars(reducer).values():
            if isinstance(value, Reducer):
                yield from hidden_settings(value)


def merge_all(reducer: Reducer, partials: Sequence[Any]) -> Any:
    """Merge one or more partials in order."""
    if len(partials) > 2 and reducer._is_built_in():
        return reducer._merge_many(partials)
    return functools.reduce(reducer.merge, partials)
