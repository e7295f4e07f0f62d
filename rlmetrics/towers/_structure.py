"""Walk several results at once, with dm-tree's idea of structure but the union of their keys."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import tree

from rlmetrics._base.arrays import NUMBER_TYPES, as_rows, join, snapshot
from rlmetrics._base.checks import in_context
from rlmetrics.towers._stat_columns import reduce_numbers
from rlmetrics.towers.leaf import TD_ERROR, reduce_leaf
from rlmetrics.trees import check_depth, children, name_of

AnyPath = tuple[Any, ...]

_DICT, _LIST, _TEXT, _NUMBER = "a dict", "a list or tuple", "a string", "a number or an array"
_KINDS = {dict: _DICT, **dict.fromkeys([np.ndarray, *NUMBER_TYPES], _NUMBER)}


def _is_dict(node: Any) -> bool:
    """dm-tree does not know dataclasses, so one comes back as a dict."""
    return isinstance(node, Mapping) or (is_dataclass(node) and children(node) is not None)


def _kind(node: Any, path: AnyPath) -> str:
    if type(node) in _KINDS:
        return _KINDS[type(node)]
    if _is_dict(node):
        return _DICT
    if isinstance(node, str):
        return _TEXT
    # dm-tree also enters a dict's views, which are refused as leaves here.
    has_items = isinstance(node, Sequence) or hasattr(node, "__attrs_attrs__")
    return _LIST if path != TD_ERROR and has_items and tree.is_nested(node) else _NUMBER


def _common_kind(nodes: Sequence[Any], path: AnyPath) -> str:
    one_of_each_type = dict(zip(map(type, nodes), nodes)).values()
    first, *others = dict.fromkeys([_kind(node, path) for node in one_of_each_type])
    if others:
        raise ValueError(
            f"{name_of(path)!r} is {first} in one result but {others[0]} in a later one. "
            "Give one of them another key."
        )
    if first in (_DICT, _LIST):
        check_depth(path)
    return first


def _items(node: Any) -> dict[Any, Any]:
    """The children of a branch by key, by field name or by position."""
    if type(node) is dict:
        return node
    if _is_dict(node):
        return dict(children(node) or ())
    if isinstance(node, Sequence):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    return {field.name: getattr(node, field.name) for field in type(node).__attrs_attrs__}


def _rebuild(nodes: Sequence[Any], items: dict[Any, Any], path: AnyPath) -> Any:
    """Put `items` into a structure of the type of `nodes`."""
    if _is_dict(nodes[0]):
        return items
    like = next((node for node in nodes if [*_items(node)] == [*items]), None)
    if like is None:
        raise ValueError(f"{name_of(path)!r} is a tuple with other fields in a later result.")
    shallow = tree.traverse(lambda node: None if node is like else 0, like)
    return tree.unflatten_as(shallow, list(items.values()))


def reduce_trees(nodes: Sequence[Any], path: AnyPath = (), *, keep_shape: bool) -> Any:
    """Reduce the results of several towers or steps to one, which shares nothing with them."""
    nodes = [node for node in nodes if node is not None]
    if not nodes or _common_kind(nodes, path) in (_TEXT, _NUMBER):
        return reduce_leaf(path, nodes, keep_shape=keep_shape)
    branches = [_items(node) for node in nodes]
    done = reduce_numbers(branches, skip=None if path else TD_ERROR[0])
    if len(done) < len(branches[0]) or not done:
        keys = dict.fromkeys([key for branch in branches for key in branch])
        done = {
            key: done[key]
            if key in done
            else reduce_trees([b.get(key) for b in branches], (*path, key), keep_shape=keep_shape)
            for key in keys
        }
    return _rebuild(nodes, done, path)


def copy_tree(node: Any, path: AnyPath = ()) -> Any:
    """Copy a result, with its leaves as Python numbers, strings and numpy arrays."""
    if node is None or type(node) is float:
        return node
    if _common_kind([node], path) in (_TEXT, _NUMBER):
        return snapshot(repr(name_of(path)), node)
    items = {key: copy_tree(child, (*path, key)) for key, child in _items(node).items()}
    return _rebuild([node], items, path)


def fit(earlier: Any, later: Any, path: AnyPath = ()) -> Any:
    """Raise unless two copied results can be reduced together; return an example of their union."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    kind = _common_kind([earlier, later], path)
    if kind == _NUMBER and path == TD_ERROR:
        try:
            return join([as_rows(np.asarray(earlier))[:1], as_rows(np.asarray(later))[:1]])[:1]
        except ValueError as error:
            raise in_context(repr(name_of(path)), error) from None
    if kind in (_TEXT, _NUMBER):
        return earlier
    union, items = dict(_items(earlier)), _items(later)
    if [*union] == [*items] and {*map(type, union.values()), *map(type, items.values())} == {float}:
        return earlier
    for key, child in items.items():
        union[key] = fit(union.get(key), child, (*path, key))
    return _rebuild([earlier, later], union, path)
