"""What a sink is, and what every sink does to a row before it writes it."""

from __future__ import annotations

import json
import math
import os
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rlmetrics._base.arrays import Array, check_list_depth, snapshot
from rlmetrics.trees import Tree, by_name, leaves

Row = dict[str, Any]
Cell = float | str | Array | None  # A value as a table or a chart takes it.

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
    row = {name: _plain_value(name, leaf) for name, leaf in by_name(leaves(tree)).items()}
    if "step" in row and "metrics/step" in row:
        raise ValueError(
            "A metric called 'step' is written as 'metrics/step', which this row also has. "
            "Give one of them another key."
        )
    return row


def written_row(tree: Tree) -> Row:
    """Return a plain row under the names that a built-in sink writes."""
    row = plain_row(tree)
    if "step" not in row:
        return row
    return {"metrics/step" if name == "step" else name: value for name, value in row.items()}


def _plain_value(name: str, leaf: object) -> object:
    """Copy numbers as Python's own or as a numpy array, and let anything else through."""
    if type(leaf) in _SIMPLE:
        return leaf
    if _holds_none(name, leaf):  # An array would have NaN in its place.
        return _copy_value(leaf)
    try:
        return snapshot(repr(name), leaf)
    except (TypeError, ValueError):
        if _is_numeric(leaf):
            raise
    return _copy_value(leaf)


def _holds_none(name: str, value: object, depth: int = 0) -> bool:
    if not isinstance(value, list | tuple):
        return value is None
    check_list_depth(repr(name), depth)
    # Every item is visited, even after a None, so that a cycle is always refused.
    found = [_holds_none(name, item, depth + 1) for item in value]
    return any(found)


def _is_numeric(leaf: object) -> bool:
    """Tell numbers that could not be read from an object that was never meant as numbers."""
    is_tensor = hasattr(leaf, "is_complex")
    kind = getattr(getattr(leaf, "dtype", None), "kind", None)
    return is_tensor or isinstance(leaf, complex) or kind in ("b", "i", "u", "f", "c")


def copy_row(row: Row) -> Row:
    """Copy a row that is plain already, with the lists and arrays that its owner may change."""
    return {name: _copy_value(value) for name, value in row.items()}


def _copy_value(value: Any) -> object:
    if type(value) is list:
        return [_copy_value(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.copy()
    return value


def is_cell(value: object) -> bool:
    """Tell a number, text, None or an array of numbers from all else."""
    if not isinstance(value, np.ndarray):
        return type(value) in _SIMPLE
    if value.dtype.kind == "O":  # This is how integers too large for int64 are kept.
        return all(type(item) is int for item in value.flat)
    return value.dtype.kind in "biuf"


def as_cell(value: Any) -> Cell:
    """Return a plain value as a cell. Any other list becomes JSON, and an object its text."""
    cell: Cell = value if is_cell(value) else as_json(value)
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    return cell


def as_table_cell(value: object) -> Cell:
    """As `as_cell`, but an array of one element becomes that number."""
    cell = as_cell(value)
    if isinstance(cell, np.ndarray) and cell.size == 1:
        return as_cell(cell.item())
    return cell


def as_json(value: object, depth: int = 0) -> Any:
    """Return a value in the types of strict JSON. An object that has none becomes its text."""
    check_list_depth("A value", depth)
    if not isinstance(value, list | tuple | np.ndarray):
        value = _plain_value("a list", value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf" and np.isfinite(value).all():
            return value.tolist()
        return as_json(value.tolist(), depth)
    if isinstance(value, list | tuple):
        return [as_json(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    if type(value) in _SIMPLE:
        return value
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def to_utf8(text: str) -> bytes:
    """Encode any text. A lone surrogate, which UTF-8 lacks, is spelled with a backslash."""
    return text.encode("utf-8", "backslashreplace")
