"""The fast path: plain numbers under known keys are appended to one list, to be folded later.

Nothing here checks input or raises on it. Whatever is not plainly a few real numbers, under a key
that the plain path has already accepted, is handed back to that path.
"""

import contextlib
import struct
from typing import Any

from rlmetrics._base.arrays import NUMBER_TYPES
from rlmetrics._ledger.readers import Reader, few_numbers, reader_for, reader_for_dicts
from rlmetrics._ledger.table import Cell
from rlmetrics.reducers.base import NO_STEP, Form, Reducer
from rlmetrics.trees import Path

_BLOCK = 16_384
_VALUES_PER_KEY = 32  # With many keys, a longer block keeps the cost for each key small.
_PATIENCE = 16  # A dict that keeps changing is studied only once in this many calls.

_pack_slot = struct.Struct("q").pack
_SLOT_BYTES = 8

Rest = list[tuple[Path, Any, Any]]  # The parent's path, a key and a value, for the plain path.


def can_tape(reducer: Reducer) -> bool:
    """A user's reducer is not deferred, so that the `add` with the bad value is what raises."""
    return reducer._form is Form.VALUES and reducer._built_in


class Branch:
    """The known keys of one dict in the tree, and what that dict held the last time."""

    __slots__ = ("branches", "last_keys", "last_slots", "path", "patience", "read", "slots")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slots: dict[Any, bytes] = {}
        self.branches: dict[Any, Branch] = {}
        # Callers mostly repeat their keys, and comparing them is quicker than looking them up.
        self.last_keys: list[Any] = []
        self.last_slots = b""
        self.read: Reader | None = None  # Reads all leaves at once, while they are of one sort.
        self.patience = 0  # Calls to let pass before `learn` tries again.

    def learn(self, tree: dict[Any, Any]) -> None:
        """Prepare to read at one stroke the dicts like `tree`, all of whose keys are known."""
        self.patience -= 1
        if self.patience > 0:
            return
        self.patience = _PATIENCE
        leaves = [*tree.values()]
        with contextlib.suppress(KeyError):  # An int key, or a dict beside a number.
            if leaves and all(type(leaf) is dict for leaf in leaves):
                inner = zip(map(self.branches.__getitem__, tree), leaves)
                slots = [branch.slots[key] for branch, leaf in inner for key in leaf]
                read = reader_for_dicts(leaves)
            else:
                slots, read = [self.slots[key] for key in tree], reader_for(leaves)
            self.last_keys, self.last_slots, self.read = [*tree], b"".join(slots), read


def _token(key: Any) -> Any:
    """What `Branch` files `key` under. A plain 1 would also be found by 1.0 and True."""
    return key if type(key) is str else (int, key) if type(key) is int else None


class Tape:
    """Numbers that wait to be folded into the cells of a table."""

    def __init__(self) -> None:
        self.root = Branch(())
        self.slot_of: dict[Cell, bytes] = {}
        self.limit = _BLOCK
        self.clear()

    def clear(self) -> None:
        self.values: list[Any] = []
        self.slots = bytearray()  # For each value, its cell's place in `slot_of`, as an int64.
        self.marks: list[Any] = []  # Start, stop, weight and step of the runs that have either.
        self.arrays: list[tuple[bytes, list[Any]]] = []  # Those of the call that is under way.

    def scan(self, tree: dict[Any, Any], branch: Branch, rest: Rest) -> None:
        """Record the numbers under known keys, and append everything else to `rest`."""
        read, values = branch.read, self.values
        if read is not None:
            keys = [*tree]
            try:
                if keys != branch.last_keys:
                    if branch.branches:  # The reader may be one of dicts, made for those keys.
                        raise KeyError
                    branch.last_slots = b"".join(map(branch.slots.__getitem__, keys))
                    branch.last_keys = keys
                values += read(tree.values())
            except (KeyError, TypeError, RuntimeError):
                del values[len(self.slots) // _SLOT_BYTES :]
                branch.read = None
            else:
                self.slots += branch.last_slots
                return
        slots, waiting = branch.slots, len(rest) + len(self.arrays)
        for key, leaf in tree.items():
            token, kind = key if type(key) is str else _token(key), type(leaf)
            if kind is dict:
                if token in branch.branches:
                    self.scan(leaf, branch.branches[token], rest)
                    continue
            elif token in slots:
                numbers = [leaf] if kind in NUMBER_TYPES else few_numbers(leaf)
                if numbers:
                    if len(numbers) > 1:
                        self.arrays.append((slots[token], numbers))
                    else:
                        self.slots += slots[token]
                        values += numbers
                    continue
            rest.append((branch.path, key, leaf))
        if waiting == len(rest) + len(self.arrays):
            branch.learn(tree)

    def append(self, cell: Cell, numbers: list[Any]) -> None:
        """Record a leaf's numbers for `cell`, whose key `scan` knows from now on."""
        slot = self.slot_of.get(cell)
        if slot is None:
            branch = self.root
            for key in cell.path[:-1]:
                if _token(key) not in branch.branches:
                    branch.branches[_token(key)] = Branch((*branch.path, key))
                branch = branch.branches[_token(key)]
            slot = _pack_slot(len(self.slot_of))
            self.slot_of[cell] = branch.slots[_token(cell.path[-1])] = slot
            if _VALUES_PER_KEY * len(self.slot_of) > self.limit:
                self.limit *= 2
        self.arrays.append((slot, numbers))

    def end_call(self, start: int, weight: float | None, step: int) -> None:
        """Give the values from `start` on their weight and step. An array shares its weight."""
        stop = len(self.values)
        if stop > start and (weight is not None or step != NO_STEP):
            self.marks += start, stop, 1.0 if weight is None else weight, step
        while self.arrays:
            slot, numbers = self.arrays.pop()
            start, stop = stop, stop + len(numbers)
            self.slots += slot * len(numbers)
            self.values += numbers
            if weight is not None or step != NO_STEP:
                self.marks += start, stop, 1.0 if weight is None else weight / len(numbers), step

    def undo_call(self, start: int) -> None:
        """Forget the values from `start` on."""
        del self.values[start:], self.slots[start * _SLOT_BYTES :], self.arrays[:]
        while self.marks and self.marks[-4] >= start:
            del self.marks[-4:]
