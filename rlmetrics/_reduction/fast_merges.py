"""Accelerator: most workers send the same keys, so `zip` can sort their partials by key."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlmetrics._engine.rules import Key


def by_key(all_partials: Sequence[Mapping[Key, Any]]) -> dict[Key, Sequence[Any]] | None:
    """Each key's partials in order, or None unless all have the same keys in the same order."""
    keys = list(all_partials[0]) if all_partials else []
    if any(list(partials) != keys for partials in all_partials):
        return None
    return dict(zip(keys, zip(*[partials.values() for partials in all_partials])))
