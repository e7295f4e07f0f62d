"""Gymnasium's vector infos have a mask `_key` beside each `key`, to say which envs gave it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlmetrics.trees import Path, check_depth


def is_mask(key: object, siblings: Mapping[Any, Any]) -> bool:
    """Whether `siblings[key]` is there, and is the mask of another entry."""
    if not isinstance(key, str) or not key.startswith("_"):
        return False
    if key not in siblings or not _holds_bools(siblings[key]):
        return False
    name = key.removeprefix("_")
    # The mask of the key 3 is "_3". A TensorDict iterates over its batch, not over its keys.
    return name in siblings or name in map(str, siblings.keys())


def _holds_bools(value: object) -> bool:
    """Whether it is any framework's array of bools. This reads nothing from a device."""
    dtype = getattr(value, "dtype", None)
    # A framework has either numpy's dtypes, as JAX does, or its own, such as `torch.bool`.
    return dtype == np.bool_ or str(dtype).endswith(".bool")


def without_masks(tree: object, path: Path = ()) -> object:
    """Return a copy of nested mappings that leaves out their masks."""
    if not isinstance(tree, Mapping):
        return tree
    check_depth(path)
    return {
        key: without_masks(value, (*path, key))
        for key, value in tree.items()
        if not is_mask(key, tree)
    }
