"""Accelerator: a trie of the leaves that earlier walks have found, so that most need no work."""

from typing import Any

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES
from rlmetrics._base.frameworks import framework_of
from rlmetrics._engine.rules import NUMBER
from rlmetrics._reduction.rules import Leaf
from rlmetrics._reduction.walking import Walk, kind_of
from rlmetrics.trees import Path, children, plain_key


class _Branch:
    """A node of the trie: what has been seen in the dict at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.branches: dict[str | int, _Branch] = {}
        self.leaves: dict[tuple[str | int, str], Leaf] = {}  # By key and kind.
        # The numbers with a simple rule again, by key alone. Int keys stay out, since a lookup
        # would take the keys 1.0 and True for 1, where they must be refused.
        self.simple: dict[str, Leaf] = {}


class KnownLeaves:
    """Leaves whose names are claimed. It only grows, so its owner replaces it now and then."""

    def __init__(self) -> None:
        self._root = _Branch(())
        self._leaf_types: set[type] = set(NUMBER_TYPES)  # Never a branch, a string or None.

    def learn(self, walk: Walk) -> None:
        for leaf, value in zip(walk.leaves, walk.values):
            *parents, key = leaf.path
            branch = self._root
            for parent in parents:
                if parent not in branch.branches:
                    branch.branches[parent] = _Branch((*branch.path, parent))
                branch = branch.branches[parent]
            if (key, leaf.kind) not in branch.leaves:
                branch.leaves[key, leaf.kind] = leaf
                if leaf.kind == NUMBER and leaf.rule.is_simple and isinstance(key, str):
                    branch.simple[key] = leaf
            if type(value) is np.ndarray or framework_of(type(value)):
                self._leaf_types.add(type(value))

    def walk(self, tree: Any, skip_strings: bool) -> Walk | None:
        """What the plain walk would find, or None unless every leaf is known."""
        node = tree if type(tree) is dict else _as_dict(tree)
        if node is None:
            return None
        found = Walk([], [], [])
        try:
            self._walk(self._root, node, skip_strings, found)
        except KeyError:  # A leaf or a branch that is not in the trie.
            return None
        return found

    def _walk(self, branch: _Branch, node: dict[Any, Any], skip_strings: bool, found: Walk) -> None:
        leaves, values, unchecked = found
        simple = branch.simple
        for key, value in node.items():
            if type(value) in self._leaf_types and key in simple:
                if type(value) not in NUMBER_TYPES:
                    unchecked.append(len(values))
                leaves.append(simple[key])
                values.append(value)
                continue
            if type(key) is not str:
                key = plain_key(branch.path, key)
            below = value if type(value) is dict else _as_dict(value)
            if below is None:
                unchecked.append(len(values))
                leaves.append(branch.leaves[key, kind_of(value, skip_strings)])
                values.append(value)
            elif below:
                self._walk(branch.branches[key], below, skip_strings, found)


def _as_dict(node: Any) -> dict[Any, Any] | None:
    items = children(node)
    return None if items is None else dict(items)
