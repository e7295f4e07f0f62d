"""A table as JSON types, and back."""

from typing import Any

from rlmetrics._base.checks import in_context
from rlmetrics._base.codec import decode, encode
from rlmetrics._ledger.outline import NOTHING, NUMBER, TEXT
from rlmetrics._ledger.partial import Partial, freeze
from rlmetrics._ledger.rules import Rules
from rlmetrics._ledger.table import Cell, Table
from rlmetrics.trees import name_of

_KINDS = {"None": NOTHING, "text": TEXT}  # Any other label is the repr of a reducer.


def label_of(cell: Cell) -> str:
    return next((label for label, kind in _KINDS.items() if kind == cell.kind), repr(cell.reducer))


def save_table(table: Table) -> list[dict[str, Any]]:
    entries = []
    for cell in table.cells.values():
        try:
            partial = encode(cell.partial)
        except TypeError as error:
            raise in_context(repr(cell.name), error) from None
        nans = table.nans.get(cell.name, 0)
        entries.append(
            {"path": list(cell.path), "reducer": label_of(cell), "partial": partial, "nans": nans}
        )
    return entries


def load_table(entries: list[dict[str, Any]], rules: Rules) -> Partial:
    """Read what `save_table` wrote, if `rules` give each key the reducer that it had."""
    loaded, nans = [], {}
    for entry in entries:
        path, kind = tuple(entry["path"]), _KINDS.get(entry["reducer"], NUMBER)
        cell = Cell(path, name_of(path), kind, rules)
        if label_of(cell) != entry["reducer"]:
            raise ValueError(
                f"This state was made under other rules: {cell.name!r} was reduced by "
                f"{entry['reducer']}, and now by {label_of(cell)}."
            )
        loaded.append((path, kind, cell.reducer, decode(entry["partial"])))
        nans[cell.name] = entry["nans"]
    return freeze(loaded, rules.labels, nans)
