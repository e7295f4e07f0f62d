"""Walk nested dicts: what is a branch, what is a key, and what a key is called."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from rlmetrics._base.checks import describe

T = TypeVar("T")

Path = tuple[str | int, ...]
AnyPath = tuple[Any, ...]  # One whose keys have not been checked.
Children = Iterable[tuple[Any, Any]]


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _Attrs(Protocol):
    __attrs_attrs__: ClassVar[Any]


# What `Metrics.add` takes: a mapping, a named tuple, or a dataclass or attrs instance.
Tree = Mapping[Any, Any] | tuple[Any, ...] | _Dataclass | _Attrs

MAX_DEPTH = 64


def children(node: Any, open_dataclasses: bool = True) -> Children | None:
    """Return the keys and values of a branch, or None for a leaf.

    Mappings and named tuples are branches, and by default so are dataclass and attrs instances.
    """
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, Mapping):
        # A TensorDict iterates over its batch, and its `items` leave strings in their wrappers.
        return [(key, node[key]) for key in node.keys()]  # noqa: SIM118
    if isinstance(node, tuple):
        # Named tuples that are made in C, such as what `torch.max` returns, have no `_fields`.
        fields = getattr(node, "_fields", None) or getattr(node, "__match_args__", None)
        if fields is None:
            return None
        return zip(fields, node)
    if not open_dataclasses:
        return None
    names = _field_names(node.__class__)
    if names is None:
        return None
    return [(name, getattr(node, name)) for name in names]


def as_branch(tree: object) -> dict[Any, Any]:
    """The keys and values of a tree, in a plain dict."""
    items = children(tree)
    if items is None:
        raise TypeError(
            f"tree must be a mapping, a named tuple or a dataclass, got {describe(tree)}."
        )
    return dict(items)


@functools.lru_cache(maxsize=256)
def _field_names(cls: Any) -> list[str] | None:
    """The fields of a dataclass or attrs class, unless it stands for a number or an array."""
    if hasattr(cls, "__array__") or issubclass(cls, Real | Sequence):
        return None
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    return None


def is_mask(key: object, siblings: Mapping[Any, Any]) -> bool:
    """Whether `siblings[key]` is there, and is the mask of another entry.

    Gymnasium's vector infos have an array of bools `_key` beside each `key`, to say which envs
    gave it.
    """
    if not isinstance(key, str) or not key.startswith("_"):
        return False
    if key not in siblings or not _holds_bools(siblings[key]):
        return False
    name = key.removeprefix("_")
    # The mask of the key 3 is "_3". A TensorDict iterates over its batch, not over its keys.
    return name in siblings or name in map(str, siblings.keys())


def _holds_bools(value: object) -> bool:
    """Whether it is a list of bools, or any framework's array of them. It reads no device."""
    if isinstance(value, list):
        return set(map(type, value)) == {bool}
    dtype = getattr(value, "dtype", None)
    # A framework has either numpy's dtypes, as JAX does, or its own, such as `torch.bool`.
    return dtype == np.bool_ or str(dtype).endswith(".bool")


def name_of(path: AnyPath, sep: str = "/") -> str:
    """Return the keys of `path`, joined by `sep`."""
    return sep.join(map(str, path))


def check_depth(path: AnyPath) -> None:
    """Refuse a branch at `path` if its keys would lie too deep."""
    if len(path) >= MAX_DEPTH:
        raise ValueError(
            f"{name_of(path[:4]) + '/...'!r} nests more than {MAX_DEPTH} levels deep. "
            "Does it contain itself?"
        )


def plain_key(parent: Path, key: object) -> str | int:
    """Return `key` as an exact `str` or `int`, so that enums and numpy keys can be stored."""
    if isinstance(key, str):
        return str.__str__(key)  # For an enum, `str(key)` would give its name, not its value.
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    where = f" under {name_of(parent)!r}" if parent else ""
    raise TypeError(f"Keys must be str or int, got {describe(key)}{where}.")


def leaves(tree: Any, open_dataclasses: bool = True) -> list[tuple[Path, Any]]:
    """Return the path and value of each leaf, in the order given."""
    found: list[tuple[Path, Any]] = []
    _collect((), as_branch(tree).items(), open_dataclasses, found)
    return found


def _collect(
    parent: Path, items: Children, open_dataclasses: bool, found: list[tuple[Path, Any]]
) -> None:
    for key, value in items:
        path = (*parent, plain_key(parent, key))
        if type(value) is float:  # The usual leaf, which is spared the questions of `children`.
            found.append((path, value))
            continue
        below = children(value, open_dataclasses)
        if below is None:
            found.append((path, value))
        else:
            check_depth(path)
            _collect(path, below, open_dataclasses, found)


def nest(items: Iterable[tuple[Path, Any]]) -> dict[Any, Any]:
    """Build nested dicts from paths and values. A None gives way to a value or a branch there."""
    tree: dict[Any, Any] = {}
    for path, value in items:
        branch = tree
        for key in path[:-1]:
            if branch.get(key) is None:
                branch[key] = {}
            branch = branch[key]
        if branch.get(path[-1]) is None:
            branch[path[-1]] = value
    return tree


def by_name(items: Iterable[tuple[Path, T]], sep: str = "/") -> dict[str, T]:
    """Return the values under the names of their paths, no two of which may be the same."""
    flat: dict[str, T] = {}
    for path, value in items:
        name = name_of(path, sep)
        if name in flat:
            raise same_name_error(name)
        flat[name] = value
    return flat


def same_name_error(name: str, paths: str = "") -> ValueError:
    """Return the error for two paths with one name. `paths` may say which they are."""
    detail = f": {paths}" if paths else ""
    return ValueError(f"Two paths have the name {name!r}{detail}. Give one of them another key.")


def flatten_tree(tree: Tree, sep: str = "/") -> dict[str, Any]:
    """Return the leaves of nested dicts in one flat dict.

    Args:
        tree: Nested mappings or named tuples, with `str` or `int` keys. It may be a dataclass, but
            a dataclass inside it is a leaf.
        sep: What joins the keys of a path into a name.

    Returns:
        `{name: leaf}` in the order given. The leaves are the objects themselves, not copies.

    Raises:
        ValueError: If two paths have one name.

    >>> flatten_tree({"policy": {"loss": 0.5}, "lr": 0.1})
    {'policy/loss': 0.5, 'lr': 0.1}
    """
    if not isinstance(sep, str):
        raise TypeError(f"sep must be a string, got {describe(sep)}.")
    return by_name(leaves(tree, open_dataclasses=False), sep)
