"""A table as JSON types, and back."""

from typing import Any

from rlmetrics._checks import in_context
from rlmetrics._codec import decode, encode
from rlmetrics._engine.outline import NOTHING, NUMBER, TEXT
from rlmetrics._engine.table import Cell, Partial, Table
from rlmetrics.rules import Rules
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
    paths = tuple(tuple(entry["path"]) for entry in entries)
    kinds = "".join(_KINDS.get(entry["reducer"], NUMBER) for entry in entries)
    nans = {}
    for name, kind, entry in zip(map(name_of, paths), kinds, entries):
        nans[name] = entry["nans"]
        if kind == NUMBER and entry["reducer"] != repr(rules.reducer_for(name)):
            raise ValueError(
                f"This state was made under other rules: {name!r} was reduced by "
                f"{entry['reducer']}, and now by {rules.reducer_for(name)!r}."
            )
    partials = tuple(decode(entry["partial"]) for entry in entries)
    return Partial(paths, kinds, partials, nans, 0.0, rules.labels)
