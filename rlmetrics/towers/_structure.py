"""Walk several results at once, with dm-tree's idea of structure but the union of their keys.

Unlike in the rest of the package, a list or a tuple is a branch here, as it is for RLlib.
"""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import tree

from rlmetrics._base.arrays import NUMBER_TYPES, Array, as_rows, snapshot
from rlmetrics.towers._stat_columns import reduce_numbers
from rlmetrics.towers.leaf import TD_ERROR_PATH, join_td_errors, reduce_leaf
from rlmetrics.trees import AnyPath, check_depth, children, name_of

# The kinds of node, in the words of the errors. An attrs instance counts as a tuple.
_DICT = "a dict"
_SEQUENCE = "a list or tuple"
_STRING = "a string"
_NUMBER = "a number or an array"

_LEAF_KINDS = (_STRING, _NUMBER)
_KIND_OF_TYPE = {dict: _DICT, np.ndarray: _NUMBER, **dict.fromkeys(NUMBER_TYPES, _NUMBER)}


def reduce_trees(nodes: Sequence[Any], path: AnyPath = (), *, keep_shapes: bool) -> Any:
    """Reduce the results of several towers or steps to one, which shares nothing with them."""
    nodes = [node for node in nodes if node is not None]
    if not nodes or _common_kind(nodes, path) in _LEAF_KINDS:
        return reduce_leaf(path, nodes, keep_shapes=keep_shapes)

    branches = [items_of(node) for node in nodes]
    by_columns = reduce_numbers(branches, path)
    if by_columns and len(by_columns) == len(branches[0]):
        return _rebuild(nodes, by_columns, path)

    all_keys = dict.fromkeys([key for branch in branches for key in branch])
    items = {}
    for key in all_keys:
        if key in by_columns:
            items[key] = by_columns[key]
        else:
            below = [branch.get(key) for branch in branches]
            items[key] = reduce_trees(below, (*path, key), keep_shapes=keep_shapes)
    return _rebuild(nodes, items, path)


def copy_tree(node: Any, path: AnyPath = ()) -> Any:
    """Copy a result, with its leaves as Python numbers, strings and numpy arrays."""
    if node is None or type(node) is float:
        return node
    if _common_kind([node], path) in _LEAF_KINDS:
        return snapshot(repr(name_of(path)), node)
    items = {key: copy_tree(child, (*path, key)) for key, child in items_of(node).items()}
    return _rebuild([node], items, path)


def union_example(earlier: Any, later: Any, path: AnyPath = ()) -> Any:
    """Return one result with the keys of two copied ones, or raise if they cannot be reduced.

    Only its structure matters: what can be reduced with it can be reduced with both.
    """
    if earlier is None:
        return later
    if later is None:
        return earlier
    kind = _common_kind([earlier, later], path)
    if kind == _NUMBER and path == TD_ERROR_PATH:
        return _first_row(join_td_errors([_first_row(earlier), _first_row(later)]))
    if kind in _LEAF_KINDS:
        return earlier

    union = dict(items_of(earlier))
    later_items = items_of(later)
    if list(union) == list(later_items) and _all_floats(union) and _all_floats(later_items):
        return earlier  # The usual stats, which need no look at each key.
    for key, child in later_items.items():
        union[key] = union_example(union.get(key), child, (*path, key))
    return _rebuild([earlier, later], union, path)


def _first_row(td_error: Array | float) -> Array:
    return as_rows(np.asarray(td_error))[:1]


def _all_floats(items: dict[Any, Any]) -> bool:
    return set(map(type, items.values())) == {float}


def items_of(branch: Any) -> dict[Any, Any]:
    """Return the children of a branch by key, by field name or by position."""
    if type(branch) is dict:
        return branch
    if _is_dict(branch):
        return dict(children(branch) or ())
    if isinstance(branch, Sequence):
        keys = getattr(branch, "_fields", range(len(branch)))
        return dict(zip(keys, branch))
    return {field.name: getattr(branch, field.name) for field in type(branch).__attrs_attrs__}


def _rebuild(nodes: Sequence[Any], items: dict[Any, Any], path: AnyPath) -> Any:
    """Put `items` into a dict, or into the type of the first of `nodes` that has all their keys."""
    if _is_dict(nodes[0]):
        return items
    for node in nodes:
        if list(items_of(node)) == list(items):
            return tree.unflatten_as(_top_level_of(node), list(items.values()))
    raise ValueError(f"{name_of(path)!r} is a tuple with other fields in a later result.")


def _top_level_of(branch: Any) -> Any:
    """The branch with a 0 for each child, so that dm-tree takes its children for leaves."""
    # `traverse` enters a node if the function returns None, and otherwise replaces it.
    return tree.traverse(lambda node: None if node is branch else 0, branch)


def _common_kind(nodes: Sequence[Any], path: AnyPath) -> str:
    """The kind of all `nodes`. Raise if they differ, or are branches that lie too deep."""
    one_of_each_type = {type(node): node for node in nodes}.values()
    first, *others = dict.fromkeys([_kind(node, path) for node in one_of_each_type])
    if others:
        raise ValueError(
            f"{name_of(path)!r} is {first} in one result but {others[0]} in a later one. "
            "Give one of them another key."
        )
    if first not in _LEAF_KINDS:
        check_depth(path)
    return first


def _kind(node: Any, path: AnyPath) -> str:
    if type(node) in _KIND_OF_TYPE:
        return _KIND_OF_TYPE[type(node)]
    if _is_dict(node):
        return _DICT
    if isinstance(node, str):
        return _STRING
    if path == TD_ERROR_PATH:  # There, a list is an array.
        return _NUMBER
    # dm-tree also enters a dict's views, which are refused as leaves here.
    has_items = isinstance(node, Sequence) or hasattr(node, "__attrs_attrs__")
    if has_items and tree.is_nested(node):
        return _SEQUENCE
    return _NUMBER


def _is_dict(node: Any) -> bool:
    """Mappings, and dataclasses: dm-tree does not know those, so one comes back as a dict."""
    return isinstance(node, Mapping) or (is_dataclass(node) and children(node) is not None)
