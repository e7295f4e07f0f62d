"""Walk nested dicts: what is a branch, what is a key, and what a key is called."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, Protocol

import numpy as np

from rlmetrics._base.checks import describe

Path = tuple[str | int, ...]


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _Attrs(Protocol):
    __attrs_attrs__: ClassVar[Any]


Tree = Mapping[Any, Any] | tuple[Any, ...] | _Dataclass | _Attrs

MAX_DEPTH = 64


def children(node: Any, structs: bool = True) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a branch, or None for a leaf.

    Mappings and named tuples are branches. With `structs`, so are dataclass and attrs instances.
    """
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, tuple):
        # Named tuples that are made in C, such as what `torch.max` returns, have no `_fields`.
        fields = getattr(node, "_fields", None) or getattr(node, "__match_args__", None)
        return None if fields is None else zip(fields, node)
    names = _field_names(node.__class__) if structs else None
    return None if names is None else [(name, getattr(node, name)) for name in names]


@functools.lru_cache(maxsize=256)
def _field_names(kind: Any) -> list[str] | None:
    if hasattr(kind, "__array__") or issubclass(kind, Real | Sequence):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return (
        [field.name for field in kind.__attrs_attrs__] if hasattr(kind, "__attrs_attrs__") else None
    )


def name_of(path: tuple[Any, ...], sep: str = "/") -> str:
    return sep.join(map(str, path))


def check_depth(path: tuple[Any, ...]) -> None:
    """Refuse a branch at `path` if its keys would lie too deep."""
    if len(path) >= MAX_DEPTH:
        raise ValueError(
            f"{name_of(path[:4]) + '/...'!r} nests more than {MAX_DEPTH} levels deep. "
            "Does it contain itself?"
        )


def plain_key(parent: Path, key: Any) -> str | int:
    """Return `key` as an exact `str` or `int`, so that enums and numpy keys can be stored."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    where = f" under {name_of(parent)!r}" if parent else ""
    raise TypeError(f"Keys must be str or int, got {describe(key)}{where}.")


def _collect(
    parent: Path, items: Iterable[tuple[Any, Any]], structs: bool, found: list[Any]
) -> None:
    for key, value in items:
        path = (*parent, key if type(key) is str else plain_key(parent, key))
        below = None if type(value) is float else children(value, structs)
        if below is None:
            found.append((path, value))
        else:
            check_depth(path)
            _collect(path, below, structs, found)


def leaves(tree: Any, structs: bool = True) -> list[tuple[Path, Any]]:
    """The path and value of each leaf, in the order given."""
    items, found = children(tree), list[tuple[Path, Any]]()
    if items is None:
        raise TypeError(
            f"tree must be a mapping, a named tuple or a dataclass, got {describe(tree)}."
        )
    _collect((), items, structs, found)
    return found


def put(tree: dict[Any, Any], path: Path, value: Any) -> None:
    """Put `value` into nested dicts. Anything else takes the place of a None."""
    for key in path[:-1]:
        if tree.get(key) is None:
            tree[key] = {}
        tree = tree[key]
    if tree.get(path[-1]) is None:
        tree[path[-1]] = value


def nest(items: Iterable[tuple[Path, Any]]) -> dict[Any, Any]:
    """Build nested dicts from paths and values."""
    tree: dict[Any, Any] = {}
    for path, value in items:
        put(tree, path, value)
    return tree


def flatten_tree(tree: Tree, sep: str = "/") -> dict[str, Any]:
    """Return `{name: leaf}`, where a name is the leaf's path joined by `sep`.

    The leaves are the objects that were given, and a dataclass within the tree is one of them.
    Two paths with one name are a `ValueError`.

    >>> flatten_tree({"policy": {"loss": 0.5}, "lr": 0.1})
    {'policy/loss': 0.5, 'lr': 0.1}
    """
    if not isinstance(sep, str):
        raise TypeError(f"sep must be a string, got {describe(sep)}.")
    flat: dict[str, Any] = {}
    for path, leaf in leaves(tree, structs=False):
        name = name_of(path, sep)
        if name in flat:
            raise ValueError(f"Two paths have the name {name!r}. Give one of them another key.")
        flat[name] = leaf
    return flat
