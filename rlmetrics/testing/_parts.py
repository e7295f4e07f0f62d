"""Count the rows of a batch, and cut parts of it that have its structure and types."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from rlmetrics._base.checks import describe
from rlmetrics.trees import AnyPath, check_depth, children, name_of


def count_rows(batch: object) -> int:
    """Check a batch, and return the one length of its lists and arrays."""
    lengths = list(_lengths(batch, ("batch",)))
    if not lengths:
        raise ValueError(f"batch must hold a list or an array to cut, got {describe(batch)}.")
    first_name, rows = lengths[0]
    for name, length in lengths:
        if length != rows:
            raise ValueError(
                f"{first_name!r} has {rows} rows but {name!r} has {length}. "
                "All lists and arrays of a batch must have one length."
            )
    return rows


def _lengths(node: Any, path: AnyPath) -> Iterator[tuple[str, int]]:
    """The name and length of each list and array."""
    name = name_of(path)
    if isinstance(node, list) or _is_array(node):
        yield name, len(node)
    elif (fields := children(node)) is not None:
        check_depth(path)
        for key, child in fields:
            if child is not None:
                yield from _lengths(child, (*path, key))
    elif isinstance(node, tuple):
        raise TypeError(
            f"{name!r} is a plain tuple, which could be rows or fields. "
            "Pass a list of rows, or a dict or a named tuple of fields."
        )
    else:
        raise TypeError(
            f"{name!r} must be a list, an array with rows, or a dict, named tuple or dataclass of "
            f"them, got {describe(node)}. Bind what all ranks share into fn."
        )


def _is_array(node: Any) -> bool:
    """Whether it has rows to slice, as the arrays of any framework and a TensorDict do."""
    kind = type(node)
    if issubclass(kind, tuple | dict):  # One of its fields may be called "shape".
        return False
    return hasattr(kind, "shape") and hasattr(kind, "__getitem__") and len(node.shape) > 0


def cut(batch: Any, rows: slice) -> Any:
    """Return a copy of some rows of a checked batch, which a rank is free to change in place."""
    if isinstance(batch, list):
        return type(batch)(_copied(batch[rows]))
    if _is_array(batch):
        return _copied(batch[rows])
    fields = children(batch)
    if fields is None:
        return None
    return _with_fields(batch, {key: cut(child, rows) for key, child in fields})


def _copied(value: Any, ancestors: frozenset[int] = frozenset()) -> Any:
    """Copy arrays and containers. `copy.deepcopy` would refuse a tensor that is part of a graph."""
    if _is_array(value):
        return value.clone() if hasattr(value, "clone") else copy.deepcopy(value)
    if id(value) in ancestors:  # Such as a step that refers back to its episode.
        return value
    ancestors = ancestors | {id(value)}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, ancestors) for item in value)
    fields = children(value)
    if fields is None:
        return value
    return _with_fields(value, {key: _copied(child, ancestors) for key, child in fields})


def _with_fields(node: Any, fields: dict[Any, Any]) -> Any:
    """Return a branch of the type of `node` that holds `fields`."""
    kind: Any = type(node)
    if isinstance(node, defaultdict):
        return kind(node.default_factory, fields)
    if isinstance(node, Mapping):
        try:
            return kind(fields)
        except TypeError:  # Some take only keywords, such as scikit-learn's `Bunch`.
            return kind(**fields)
    if isinstance(node, tuple):
        # Named tuples that are made in C, such as what `torch.max` returns, have no `_make`.
        make = getattr(kind, "_make", kind)
        return make(list(fields.values()))
    # A dataclass may be frozen, or have fields that its constructor does not take.
    copied = copy.copy(node)
    for name, value in fields.items():
        object.__setattr__(copied, name, value)
    return copied
