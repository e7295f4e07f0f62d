"""The plain path: check the leaves of one call, and make its entry for the tape."""

import math
from typing import Any

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, Array, as_array, check_row_shapes, snapshot
from rlmetrics._base.checks import in_context
from rlmetrics._base.shares import Share
from rlmetrics._ledger.batches import Weight, summarise
from rlmetrics._ledger.keys import NOTHING, NUMBER, TEXT, Key, Known, Leaf
from rlmetrics._ledger.layouts import Rest
from rlmetrics._ledger.ledger import Ledger, merged
from rlmetrics._ledger.tape import BLANK, CALL, CODES, PARTS, STRIDE, Entry, Part, pack_code
from rlmetrics._ledger.waiting import Waiting, fetch, unpack, weight_of
from rlmetrics.reducers.base import THIS_WORKER, Form
from rlmetrics.reducers.recent import Newest

_SMALL_ARRAY = 2048  # Up to this size, its share of a fold costs less than numpy calls of its own.
_PART = 128  # The load of a part, beside that of the values that it keeps.


class Call:
    """All that one call changes, worked out in full before `ledger` takes any of it."""

    def __init__(self, ledger: Ledger, standing: Ledger, known: Known) -> None:
        self._ledger, self._standing, self._known = ledger, standing, known
        self.partials: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._load = 0

    def entry(
        self, codes: bytes, numbers: bytes, row: Any, rest: Rest, weight: Any, step: int
    ) -> Entry:
        """Give the `rest` of the leaves, beside the plain `numbers`, their parts."""
        one_weight, parts = weight is None or type(weight) is float, dict[int, Part]()
        for at, leaf in rest:
            value, own = row[at], weight
            if one_weight and weight == 0 and leaf.address[1] == TEXT:  # It was on a device.
                leaf = self._known.leaf((leaf.address[0], NOTHING), "in this call")
                codes = codes[: 8 * at] + pack_code(leaf.number, BLANK) + codes[8 * at + 8 :]
            elif type(value) is Share:
                spread = any(key.traits.form is not Form.RAW for key in leaf.keys.values())
                value, own = unpack(value, weight, spread)
            if leaf.taped and one_weight and own is weight:
                if type(value) is not np.ndarray or value.dtype.type not in NUMBER_TYPES:
                    value = as_array(repr(leaf.name), value)
                if value.size <= _SMALL_ARRAY:
                    parts[at] = value.flatten()
                    self._load += 8 * value.size
                    continue
            parts[at] = self._part(leaf, value, own, step)
        load = self._load + len(numbers) + _PART * len(parts) + CALL
        return codes, numbers, weight if one_weight else None, step, parts, load

    def _part(self, leaf: Leaf, value: Any, weight: Weight, step: int) -> Part:
        if leaf.address[1] != NUMBER:
            text = Newest(snapshot(leaf.name, value), step, THIS_WORKER, 0, 1)
            return dict.fromkeys(leaf.keys if leaf.address[1] == TEXT else (), text), 0
        array, partials, nans = as_array(repr(leaf.name), value), {}, 0
        for slot, key in leaf.keys.items():
            partial, skipped, took = summarise(leaf.name, key.reducer, array, weight, step)
            nans = max(nans, skipped)
            if not key.reducer._is_built_in():  # Merged at once, so that this call is what raises.
                self._standing.check_rows(key, partial)
                earlier = self._ledger.partials.get(slot, key.reducer.empty())
                self.partials[slot] = merged(key, [earlier, partial])
                continue
            width = 1 if key.traits.form is Form.VALUES else math.prod(array.shape[1:])
            if took and array.shape != (0,):
                self.check_rows(key, array.shape[1:])
            partials[slot] = partial
            self._load += 8 * int(min(array.size, key.traits.keeps * max(width, 1)))
        return partials, nans

    def check_shares(self, call: Waiting) -> None:
        for at, leaf in call.rest:
            share = call.values[at]
            if type(share) is Share and share.shape != (0,) and (share.pieces or share.shape[1:]):
                for key in leaf.keys.values():
                    self.check_rows(key, share.shape[1:])

    def check_rows(self, key: Key, shape: tuple[int, ...]) -> None:
        """Raise now what the fold or the reduce would raise for rows of this shape."""
        if key.traits.form is Form.VALUES:
            return
        if key.slot not in self._ledger.shapes:
            example: Array = np.ones((0, *shape) if shape else 1)
            for ledger in (self._standing, self._ledger):
                ledger.check_rows(key, key.reducer.partial(example, None))
        try:
            check_row_shapes(self._ledger.shapes.get(key.slot, shape), shape)
        except ValueError as error:
            raise in_context(repr(key.name), error) from None
        self.shapes[key.slot] = shape


def read_waiting(tape: list[Any], known: Known) -> tuple[list[Any], dict[str, str]]:
    """The tape with its waiting calls read, and why those that had to be dropped were."""
    entries = [tape[start : start + STRIDE] for start in range(0, len(tape), STRIDE)]
    try:
        return _read(entries, known), {}
    except Exception:
        read, faults = [], {}
        for entry in entries:
            try:
                read += _read([entry], known)
            except Exception as error:  # A bad weight, or a computation that failed on its device.
                indices = np.frombuffer(entry[CODES], "<i4")[::2]
                faults[", ".join(repr(known.by_index[at].name) for at in indices)] = str(error)
        if not faults:  # No call is to blame, so it was a signal handler's error.
            raise
        return read, faults


def _read(entries: list[list[Any]], known: Known) -> list[Any]:
    fetched = iter(fetch([entry[PARTS] for entry in entries if type(entry[PARTS]) is Waiting]))
    tape: list[Any] = []
    for entry in entries:
        if type(entry[PARTS]) is not Waiting:
            tape += entry
            continue
        call, fresh = next(fetched), Call(Ledger(), Ledger(), known)
        codes, numbers, _, step, _, _ = entry
        tape += fresh.entry(codes, numbers, call.values, call.rest, weight_of(call), step)
    return tape
