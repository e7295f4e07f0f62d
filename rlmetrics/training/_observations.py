"""Observations that are one array or a nested dict of arrays, and values that are laid out alike.

Inside the Normalizer, either is a flat dict by path. One array has the empty path.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from rlmetrics._base.arrays import Array, Shape
from rlmetrics._base.checks import describe, whole_number
from rlmetrics.trees import Path, leaves, name_of, nest

T = TypeVar("T")


def read_shapes(shape: object) -> dict[Path, Shape]:
    """Check the Normalizer's argument `shape`, and return the shape of each array."""
    if not isinstance(shape, Mapping):
        return {(): _read_shape((), shape)}
    shapes = {path: _read_shape(path, sizes) for path, sizes in leaves(shape)}
    if not shapes:
        raise ValueError("shape must have at least one key, got an empty dict.")
    return shapes


def _read_shape(path: Path, sizes: object) -> Shape:
    if not isinstance(sizes, tuple | list):
        sizes = (sizes,)
    return tuple(whole_number(subscript("shape", path), size, minimum=0) for size in sizes)


def subscript(argument: str, path: Path) -> str:
    """What an error calls the part of `argument` at `path`, such as `x['arm/angle']`."""
    if not path:
        return argument
    return f"{argument}[{name_of(path)!r}]"


def look_up(argument: str, tree: object, path: Path) -> object:
    """Return the part of `tree` at `path`. Errors call the tree `argument`."""
    if not path:
        return tree
    for depth, key in enumerate(path):
        if not isinstance(tree, Mapping):
            parent = subscript(argument, path[:depth])
            raise TypeError(f"{parent} must be a dict, got {describe(tree)}.")
        if key not in tree:
            raise ValueError(
                f"{argument} lacks {name_of(path)!r}, which is in the Normalizer's shape."
            )
        tree = tree[key]
    return tree


def with_arrays(node: Any, arrays: dict[Path, Array], path: Path = ()) -> Any:
    """Copy the observation `node` as far down as `arrays` reach, with them in place."""
    if path in arrays:
        return arrays[path]
    if not any(target[: len(path)] == path for target in arrays):
        return node
    return {key: with_arrays(child, arrays, (*path, key)) for key, child in node.items()}


def like_observation(by_path: dict[Path, T]) -> T | dict[Any, Any]:
    """Return the one value, or the values in nested dicts."""
    if () in by_path:
        return by_path[()]
    return nest(by_path.items())
