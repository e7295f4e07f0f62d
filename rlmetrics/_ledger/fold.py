"""Turn the numbers on a tape into partials, for all keys at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._base.arrays import WHOLE_TYPES, Array, floats_of, from_numbers, widen
from rlmetrics._ledger.table import Cell, Table
from rlmetrics._ledger.tape import Tape
from rlmetrics.reducers.base import NO_STEP
from rlmetrics.reducers.basic import Mean

_WEIGHT, _STEP = 2, 3  # Places within each four of a tape's marks.


def fold(tape: Tape, table: Table) -> None:
    """Merge the waiting numbers into their cells, and empty the tape."""
    if not tape.values:
        return
    nans = dict(table.nans)
    merged = [(c, c.reducer.merge(c.partial, partial)) for c, partial in _partials(tape, nans)]

    def commit() -> None:
        for cell, partial in merged:
            cell.partial = partial
        table.nans = nans
        tape.clear()

    try:
        commit()
    except BaseException:  # Left half done by Ctrl-C, the block would be counted twice.
        commit()
        raise


def _partials(tape: Tape, nans: dict[str, int]) -> Iterator[tuple[Cell, Any]]:
    """Each cell's partial. The NaN that they skip are added to `nans`."""
    cells, floats = list(tape.slot_of), floats_of(tape.values)
    slots = np.frombuffer(bytes(tape.slots), np.int64)
    weights = _per_value(tape, _WEIGHT, 1.0)
    present = floats == floats
    if not present.all():
        skipped = np.bincount(slots[~present if weights is None else ~present & (weights > 0)])
        for cell, count in zip(cells, skipped.tolist()):
            if count:
                nans[cell.name] = nans.get(cell.name, 0) + count
    if weights is not None:
        present &= weights > 0
    means = [type(cell.reducer) is Mean for cell in cells]
    if any(means):
        kept = slice(None) if present.all() else present
        totals = _totals(slots[kept], floats[kept], None if weights is None else weights[kept])
        yield from [(cell, total) for cell, mean, total in zip(cells, means, totals) if mean]
    if not all(means):
        steps = _per_value(tape, _STEP, NO_STEP)
        for slot, places in _group(slots, present & ~np.array(means)[slots], len(cells)):
            partial = cells[slot].reducer._partial_at(
                _exact(tape.values, floats, places),
                None if weights is None else weights[places],
                NO_STEP if steps is None else steps[places],
            )
            yield cells[slot], partial


def _per_value(tape: Tape, field: int, default: float) -> Array | None:
    """Each value's weight or step, or None if all have the default."""
    given = tape.marks[field::4]
    if given.count(default) == len(given):
        return None
    edges = np.empty(2 * len(given) + 2, np.int64)
    edges[0], edges[-1] = 0, len(tape.values)
    edges[1:-1:2], edges[2:-1:2] = tape.marks[0::4], tape.marks[1::4]
    runs = np.full(2 * len(given) + 1, default)
    runs[1::2] = given
    return runs.repeat(edges[1:] - edges[:-1])


def _exact(values: list[Any], floats: Array, places: Array) -> Array:
    """The values at `places`, as integers if all of them are."""
    if type(values[places[0]]) not in WHOLE_TYPES:
        return floats[places]
    return widen(from_numbers([values[place] for place in places.tolist()]))


def _totals(slots: Array, floats: Array, weights: Array | None) -> Iterator[tuple[float, float]]:
    """`Mean.partial` for every slot at once."""
    if weights is not None:
        with np.errstate(all="ignore"):
            floats = floats * weights
    sums, counts = np.bincount(slots, floats), np.bincount(slots, weights).astype(np.float64)
    return zip(sums.tolist(), counts.tolist())


def _group(slots: Array, wanted: Array, count: int) -> Iterator[tuple[int, Array]]:
    """Each slot that has wanted values, with their places on the tape in order."""
    places = np.flatnonzero(wanted)
    slots = slots[places]
    narrow = slots.astype(np.min_scalar_type(count))  # Up to 16 bits, numpy sorts in linear time.
    places, start = places[narrow.argsort(kind="stable")], 0
    for slot, stop in enumerate(np.bincount(slots).cumsum().tolist()):
        if stop > start:
            yield slot, places[start:stop]
        start = stop
