"""The fast path: plain numbers under known keys are appended to one list and folded in blocks.

Nothing here checks input or raises on it. Whatever is not plainly a number under a key that the
plain path has already accepted is handed back to that path.
"""

import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._engine.table import Cell, Table
from rlmetrics.arrays import NUMBER_TYPES, WHOLE_TYPES, Array, as_float, from_numbers, widen
from rlmetrics.reducers.base import NO_STEP, Form, Reducer
from rlmetrics.reducers.basic import Mean
from rlmetrics.trees import Path

_BLOCK = 8192
_VALUES_PER_KEY = 32  # With many keys, a longer block keeps the cost for each key small.

_all_numbers = NUMBER_TYPES.issuperset
_pack_slot = struct.Struct("q").pack
_SLOT_BYTES = 8

Rest = list[tuple[Path, Any, Any]]  # The parent's path, a key and a value, for the plain path.


def can_tape(reducer: Reducer) -> bool:
    """A user's reducer is not deferred, so that the `add` with the bad value is what raises."""
    return reducer._form is Form.VALUES and reducer._built_in


class Branch:
    """The known keys of one dict in the tree."""

    __slots__ = ("branches", "last_keys", "last_slots", "path", "slots")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slots: dict[Any, bytes] = {}
        self.branches: dict[Any, Branch] = {}
        # Callers mostly repeat their keys, and comparing them is quicker than looking them up.
        self.last_keys: list[str] = []
        self.last_slots = b""


def _token(key: Any) -> Any:
    """What `Branch` files `key` under. A plain 1 would also be found by 1.0 and True."""
    return key if type(key) is str else (int, key) if type(key) is int else None


class Tape:
    """Numbers that wait to be folded into the cells of a table."""

    def __init__(self) -> None:
        self.root = Branch(())
        self._slot_of: dict[Cell, bytes] = {}
        self.values: list[Any] = []
        self.slots = bytearray()  # For each value, the number of its cell as an int64.
        self.marks: list[Any] = []  # Start, stop, weight and step of the calls that gave either.
        self.limit = _BLOCK

    def append(self, cell: Cell, number: Any) -> None:
        """Record one number for `cell`, whose key `scan` knows from now on."""
        slot = self._slot_of.get(cell)
        if slot is None:
            branch = self.root
            for key in cell.path[:-1]:
                if _token(key) not in branch.branches:
                    branch.branches[_token(key)] = Branch((*branch.path, key))
                branch = branch.branches[_token(key)]
            slot = _pack_slot(len(self._slot_of))
            self._slot_of[cell] = branch.slots[_token(cell.path[-1])] = slot
            self.limit = max(_BLOCK, _VALUES_PER_KEY * len(self._slot_of))
        self.slots += slot
        self.values.append(number)

    def holds(self, cell: Cell) -> bool:
        """Tell whether numbers for `cell` may be waiting."""
        return bool(self.values) and cell in self._slot_of

    def scan(self, tree: dict[Any, Any], branch: Branch, rest: Rest) -> None:
        """Record the numbers under known keys, and append everything else to `rest`."""
        leaves = tree.values()
        if _all_numbers(map(type, leaves)):
            keys = [*tree]
            if keys == branch.last_keys or _learn(branch, keys):
                self.slots += branch.last_slots
                self.values += leaves
                return
        for key, leaf in tree.items():
            token, kind = key if type(key) is str else _token(key), type(leaf)
            if kind is dict:
                if token in branch.branches:
                    self.scan(leaf, branch.branches[token], rest)
                    continue
            elif token in branch.slots:
                number = leaf if kind in NUMBER_TYPES else as_number(leaf)
                if number is not None:
                    self.slots += branch.slots[token]
                    self.values.append(number)
                    continue
            rest.append((branch.path, key, leaf))

    def cut(self, length: int) -> None:
        """Forget all but the first `length` values."""
        del self.values[length:], self.slots[length * _SLOT_BYTES :]

    def fold(self, table: Table) -> None:
        """Merge the waiting numbers into their cells."""
        if not self.values:
            return
        folded = [(cell, cell.reducer.merge(cell.partial, p)) for cell, p in self._partials(table)]
        for cell, partial in folded:
            cell.partial = partial
        self.values, self.slots, self.marks = [], bytearray(), []

    def _partials(self, table: Table) -> Iterator[tuple[Cell, Any]]:
        cells, floats = list(self._slot_of), _floats(self.values)
        slots = np.frombuffer(bytes(self.slots), np.int64)
        weights = self._per_value(2, 1.0, np.float64)
        present = floats == floats
        if not present.all():
            nans = np.bincount(slots[~present if weights is None else ~present & (weights > 0)])
            for cell, count in zip(cells, nans.tolist()):
                table.count_nans(cell.name, count)
        if weights is not None:
            present &= weights > 0
        means = [type(cell.reducer) is Mean for cell in cells]
        if any(means):
            kept = slice(None) if present.all() else present
            totals = _totals(slots[kept], floats[kept], None if weights is None else weights[kept])
            yield from ((cell, total) for cell, mean, total in zip(cells, means, totals) if mean)
        if not all(means):
            steps = self._per_value(3, NO_STEP, np.int64)
            for slot, places in _group(slots, present & ~np.array(means)[slots], len(cells)):
                yield (
                    cells[slot],
                    cells[slot].reducer._partial_at(
                        self._exact(places, floats),
                        None if weights is None else weights[places],
                        NO_STEP if steps is None else steps[places],
                    ),
                )

    def _per_value(self, field: int, default: float, dtype: type) -> Array | None:
        """Each value's weight or step, or None if all have the default."""
        given = self.marks[field::4]
        if given.count(default) == len(given):
            return None
        edges = np.empty(2 * len(given) + 2, np.int64)
        edges[0], edges[-1] = 0, len(self.values)
        edges[1:-1:2], edges[2:-1:2] = self.marks[0::4], self.marks[1::4]
        runs: Array = np.full(2 * len(given) + 1, default, dtype)
        runs[1::2] = given
        return runs.repeat(edges[1:] - edges[:-1])

    def _exact(self, places: Array, floats: Array) -> Array:
        """The values at `places`, as integers if all of them are."""
        if type(self.values[places[0]]) not in WHOLE_TYPES:
            return floats[places]
        return widen(from_numbers([self.values[place] for place in places.tolist()]))


def _learn(branch: Branch, keys: list[Any]) -> bool:
    """Remember the slots of `keys`, if all are known strings."""
    try:
        branch.last_slots = b"".join(map(branch.slots.__getitem__, keys))
    except KeyError:
        return False
    branch.last_keys = keys
    return True


def as_number(leaf: Any) -> Any:
    """The real number in a 0-d array or torch tensor, or None if `leaf` is anything else."""
    if type(leaf) is np.ndarray:
        number = None if leaf.ndim else leaf[()]
    elif type(leaf) is getattr(sys.modules.get("torch"), "Tensor", None) and not leaf.ndim:
        try:
            number = leaf.item()
        except RuntimeError:
            return None
    else:
        return None
    return number if type(number) in NUMBER_TYPES else None


def _floats(values: list[Any]) -> Array:
    try:  # Three times as fast as np.array on a list of floats.
        return np.frombuffer(struct.Struct(f"{len(values)}d").pack(*values))
    except (OverflowError, struct.error):
        return np.array([as_float(value) for value in values])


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
    # numpy sorts 16-bit integers by radix, in linear time.
    places = places[
        slots.astype(np.uint16 if count <= 1 << 16 else np.int64).argsort(kind="stable")
    ]
    start = 0
    for slot, stop in enumerate(np.bincount(slots).cumsum().tolist()):
        if stop > start:
            yield slot, places[start:stop]
        start = stop
