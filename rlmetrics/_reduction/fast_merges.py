"""Accelerator: most workers send the same keys, so their partials are a table too."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlmetrics._reduction.names import Key


def by_key(tables: Sequence[Mapping[Key, Any]]) -> dict[Key, Sequence[Any]] | None:
    """Each key's partials in order, or None unless all tables have the same keys."""
    keys = list(tables[0]) if tables else []
    if any(list(table) != keys for table in tables):
        return None
    return dict(zip(keys, zip(*[table.values() for table in tables])))
