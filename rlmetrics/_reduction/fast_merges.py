"""Accelerator: most workers send the same keys, so their partials are a table too."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlmetrics._reduction.names import Key


def by_key(tables: Sequence[Mapping[Key, Any]]) -> dict[Key, Sequence[Any]] | None:
    """Each key's partials in order, or None unless all that have keys have the same ones."""
    filled = [table for table in tables if table]
    keys = list(filled[0]) if filled else []
    if any(list(table) != keys for table in filled):
        return None
    return dict(zip(keys, zip(*[table.values() for table in filled])))
