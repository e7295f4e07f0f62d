"""What a sink is, and what every sink does to a row before it writes it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from rlmetrics._base.arrays import Array, check_list_depth, snapshot
from rlmetrics._base.checks import describe
from rlmetrics.trees import Tree, by_name, leaves

T = TypeVar("T")

Row = dict[str, Any]
Cell = float | str | Array | None  # What every built-in sink accepts.

_SIMPLE = frozenset({float, int, bool, str, type(None)})


@runtime_checkable
class Sink(Protocol):
    """The type of a sink: any callable that takes a flat row and a step.

    It may also have `close()` and `rewind(step)`, which a `Logger` then calls.

    >>> from rlmetrics import Logger, Metrics
    >>> def show(row: dict[str, float], step: int) -> None:
    ...     print(step, row)
    >>> sinks: list[Sink] = [show]
    >>> Logger(Metrics(), sinks).write({"eval": {"return": 9.5}}, 100)
    100 {'eval/return': 9.5}
    """

    def __call__(self, row: dict[str, Any], step: int, /) -> object:
        """Take one row. Raise `OSError` to be given it again with the next.

        Args:
            row: Names and values, in a dict that this sink may keep or change. Numbers are Python's
                own or numpy arrays of any shape. Other values are as the user gave them.
            step: The step that the row belongs to.

        Returns:
            Anything. It is ignored.
        """


def plain_row(tree: Tree) -> Row:
    """Copy a tree as a flat row, whose numbers are Python's own or in numpy arrays."""
    row = {name: plain_value(name, leaf) for name, leaf in by_name(leaves(tree)).items()}
    if "step" in row and "metrics/step" in row:
        raise ValueError(
            "A metric called 'step' is written as 'metrics/step', which this row also has. "
            "Give one of them another key."
        )
    return row


def plain_value(name: str, leaf: object) -> object:
    """Copy numbers as Python's own or as a numpy array, and let anything else through."""
    if type(leaf) in _SIMPLE:
        return leaf
    if _is_list_with_none(name, leaf):  # An array would have NaN in its place.
        return _copy_value(leaf)
    try:
        return snapshot(repr(name), leaf)
    except (TypeError, ValueError):
        if _is_numeric(leaf):
            raise
    return _copy_value(leaf)


def _is_list_with_none(name: str, value: object, depth: int = 0) -> bool:
    if not isinstance(value, list | tuple):
        return False
    check_list_depth(repr(name), depth)
    # Every inner list is visited, even after a None, so that a cycle is always refused.
    inner_lists = (item for item in value if isinstance(item, list | tuple))
    found_inside = [_is_list_with_none(name, item, depth + 1) for item in inner_lists]
    return any(found_inside) or any(item is None for item in value)


def _is_numeric(leaf: object) -> bool:
    """Tell numbers that could not be read from an object that was never meant as numbers."""
    is_tensor = hasattr(leaf, "is_complex")
    dtype = getattr(leaf, "dtype", None)
    kind = getattr(dtype, "kind", None)
    return is_tensor or isinstance(leaf, complex) or kind in ("b", "i", "u", "f", "c")


def copy_row(row: Row) -> Row:
    """Copy a row that is plain already, with the lists and arrays that its owner may change."""
    return {name: _copy_value(value) for name, value in row.items()}


def _copy_value(value: Any) -> object:
    if type(value) in _SIMPLE:
        return value
    if type(value) is list:
        return [_copy_value(item) for item in value]
    if is_array(value):
        return value.copy()
    return value


def is_array(value: object) -> bool:
    """Tell an array of numbers from all else."""
    if not isinstance(value, np.ndarray):
        return False
    if value.dtype.kind == "O":  # This is how integers too large for int64 are kept.
        return all(type(item) is int for item in value.flat)
    return value.dtype.kind in "biuf"


def as_cell(value: Any) -> Cell:
    """Return a number, text, None or an array of numbers. Anything else is a `TypeError`."""
    if type(value) in _SIMPLE or is_array(value):
        cell: Cell = value
        return cell
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(describe(value))


def as_table_cell(value: object) -> Cell:
    """As `as_cell`, but an array of one element becomes that number."""
    cell = as_cell(value)
    if isinstance(cell, np.ndarray) and cell.size == 1:
        number: float = cell.item()
        return number
    return cell


def convert_row(tree: Tree, convert: Callable[[object], T]) -> tuple[dict[str, T], Row]:
    """Return the converted values, with `step` renamed, and those that gave a `TypeError`."""
    converted = {}
    left_out = {}
    for name, value in plain_row(tree).items():
        written_name = "metrics/step" if name == "step" else name
        try:
            converted[written_name] = convert(value)
        except TypeError:
            left_out[name] = value
    return converted, left_out


def warn_left_out(sink: object, left_out: Row, warned: set[str]) -> None:
    """Warn of each name that is not in `warned` yet, and add it."""
    for name, value in left_out.items():
        if name not in warned:
            warned.add(name)
            warnings.warn(
                f"{sink!r} cannot hold {describe(value)}, and leaves out {name!r}. Give it as "
                "numbers or text, or to a sink that can.",
                stacklevel=3,
            )


def to_utf8(text: str) -> bytes:
    """Encode any text. A lone surrogate, which UTF-8 lacks, is spelled with a backslash."""
    return text.encode("utf-8", "backslashreplace")
