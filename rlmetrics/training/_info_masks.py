"""Gymnasium's vector infos have a mask `_key` beside each `key`, to say which envs gave it."""

from collections.abc import Mapping

from rlmetrics.trees import Path, check_depth, is_mask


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
