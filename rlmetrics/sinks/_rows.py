"""What a sink is, and what every sink does to a row before it writes it."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Collection
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rlmetrics._base.arrays import Array, check_list_depth, snapshot
from rlmetrics.trees import Tree, by_name, leaves

Row = dict[str, Any]
Cell = float | str | Array | list[Any] | None  # A value as the built-in sinks take it.

_SIMPLE = frozenset({float, int, bool, str, type(None)})
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+(?=>)")  # As in `<Image object at 0x7f3a>`.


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
    """Return a row of cells, under the names that a built-in sink writes."""
    return {
        "metrics/step" if name == "step" else name: as_cell(value)
        for name, value in plain_row(tree).items()
    }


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


def as_cell(value: Any) -> Any:
    """Let a number, text, None or an array of numbers through, and make JSON types of all else."""
    if type(value) in _SIMPLE:
        return value
    # An array of objects is how integers too large for int64 are kept.
    if isinstance(value, np.ndarray) and (
        value.dtype.kind in "biuf" or all(type(item) is int for item in value.flat)
    ):
        return value
    return as_json(value)


def squeezed(cell: Any) -> Any:
    """In a table, an array of one element is that number."""
    return cell.item() if isinstance(cell, np.ndarray) and cell.size == 1 else cell


def json_text(cell: Cell) -> str:
    """Return a list or an array as the text of one cell."""
    return json.dumps(as_json(cell), ensure_ascii=False)


def as_json(value: Any, depth: int = 0) -> Any:
    """Return a value in the types of strict JSON."""
    check_list_depth("A value", depth)
    if not isinstance(value, list | tuple | np.ndarray):
        value = _plain_value("a list", value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and np.isfinite(value).all():
        return value.tolist()
    if isinstance(value, list | tuple):
        return [as_json(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    return as_json(_contents_or_text(value), depth)


def _contents_or_text(value: Any) -> object:
    """Return what stands for an object in a log. It is the same in a run that has resumed."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Collection) and hasattr(value, "to_numpy"):
        return value.to_numpy()  # The text of a data frame leaves most of its rows out.
    return os.fsdecode(value) if isinstance(value, os.PathLike) else _ADDRESS.sub("", str(value))


def to_utf8(text: str) -> bytes:
    """Encode any text. A lone surrogate, which UTF-8 lacks, is spelled with a backslash."""
    return text.encode("utf-8", "backslashreplace")
