"""What a sink is, and what every sink does to a row before it writes it."""

import os
import warnings
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rlmetrics._base.arrays import snapshot
from rlmetrics._base.checks import describe
from rlmetrics.trees import Tree, leaves, name_of

Row = dict[str, Any]

_MAX_DEPTH = 32
_SIMPLE = frozenset({float, int, bool, str, type(None)})


@runtime_checkable
class Sink(Protocol):
    """The type of a sink: any callable that takes a flat row and a step.

    It may also have `close()` and `rewind(step)`, which a `Logger` then calls.

    >>> def show(row: dict[str, float], step: int) -> None:
    ...     print(step, row)
    >>> sinks: list[Sink] = [show]
    >>> sinks[0]({"loss": 0.5}, 100)
    100 {'loss': 0.5}
    """

    def __call__(self, row: dict[str, Any], step: int, /) -> object: ...


def plain_row(row: Tree) -> Row:
    """Copy a nested row as a flat one, whose numbers are Python's own or in numpy arrays."""
    flat: Row = {}
    for path, leaf in leaves(row):
        if (name := name_of(path)) in flat:
            raise ValueError(f"Two paths have the name {name!r}. Give one of them another key.")
        flat[name] = plain_value(name, leaf)
    if "step" in flat and "metrics/step" in flat:
        raise ValueError(
            "A metric called 'step' is written as 'metrics/step', which this row also has. "
            "Give one of them another key."
        )
    return flat


def plain_value(name: str, leaf: Any) -> Any:
    if type(leaf) in _SIMPLE:
        return leaf
    if not (isinstance(leaf, list | tuple) and _has_none(name, leaf)):
        try:
            return snapshot(repr(name), leaf)
        except (TypeError, ValueError):
            kind = getattr(getattr(leaf, "dtype", None), "kind", "O")
            if isinstance(leaf, complex) or kind in tuple("biufc") or hasattr(leaf, "is_complex"):
                raise  # These are numbers, and something is wrong with them.
    return copy_value(leaf)


def _has_none(name: str, items: list[Any] | tuple[Any, ...], depth: int = 0) -> bool:
    if depth > _MAX_DEPTH:
        raise ValueError(f"{name!r} nests over {_MAX_DEPTH} lists deep. Does it contain itself?")
    inner = [_has_none(name, item, depth + 1) for item in items if isinstance(item, list | tuple)]
    return any(inner) or any(item is None for item in items)


def copy_value(value: Any) -> Any:
    """Copy lists and arrays, which their owner may change. Other objects stay themselves."""
    if type(value) in _SIMPLE:
        return value
    if type(value) is list:
        return [copy_value(item) for item in value]
    return value.copy() if is_array(value) else value


def is_array(value: Any) -> bool:
    """Tell an array of numbers from all else. Huge integers are kept as objects."""
    if not isinstance(value, np.ndarray):
        return False
    kind = value.dtype.kind
    return kind in "biuf" or (kind == "O" and all(type(item) is int for item in value.flat))


def as_cell(value: Any) -> Any:
    """Return a number, text, None or an array of numbers. Anything else is a `TypeError`."""
    if type(value) in _SIMPLE or is_array(value):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(describe(value))


def read_row(row: Tree, convert: Callable[[Any], Any]) -> tuple[Row, Row]:
    """Split a row into what `convert` takes and what it does not, with `step` out of the way."""
    taken, left_out = {}, {}
    for name, value in plain_row(row).items():
        try:
            taken["metrics/step" if name == "step" else name] = convert(value)
        except TypeError:
            left_out[name] = value
    return taken, left_out


def warn_left_out(sink: object, left_out: Row, warned: set[str]) -> None:
    for name, value in left_out.items():
        if name not in warned:
            warned.add(name)
            warnings.warn(
                f"{sink!r} cannot hold {describe(value)}, and leaves out {name!r}. Give it as "
                "numbers or text, or to a sink that can.",
                stacklevel=3,
            )
