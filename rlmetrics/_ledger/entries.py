"""The plain path: check the leaves of one call, and make its entry for the tape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_array, check_row_shapes, snapshot, widen
from rlmetrics._base.checks import in_context
from rlmetrics._ledger.batches import Weight, summarise
from rlmetrics._ledger.keys import NUMBER, TEXT, Key, Leaf
from rlmetrics._ledger.layouts import Rest
from rlmetrics._ledger.ledger import Ledger, merged
from rlmetrics._ledger.tape import Entry, Part, pack_code
from rlmetrics.reducers.base import THIS_WORKER, Form
from rlmetrics.reducers.recent import Newest

_SMALL_ARRAY = 512  # Up to this size, its share of a fold costs less than numpy calls of its own.
_PART = 128  # The load of a part, beside that of the values that it keeps.


class Call:
    """All that one call changes, worked out in full before `ledger` takes any of it."""

    def __init__(self, ledger: Ledger, standing: Ledger) -> None:
        self._ledger, self._standing = ledger, standing
        self.partials: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.load = 0

    def entry(
        self, codes: bytes, numbers: bytes, row: Sequence[Any], rest: Rest, weight: Any, step: int
    ) -> Entry:
        """Add the `rest` of the leaves to the plain `numbers`. A small array's join those."""
        one_weight, parts = weight is None or type(weight) is float, {}
        all_codes, all_numbers = [codes], [numbers]
        for at, leaf in rest:
            value = row[at]
            if leaf.taped and one_weight:
                value = as_array(repr(leaf.name), value)
                if value.size <= _SMALL_ARRAY and (wide := widen(value)).dtype.kind != "O":
                    size = wide.size if wide.dtype.kind == "f" else -wide.size
                    all_codes.append(pack_code(leaf.number, size) * wide.size)
                    all_numbers.append(wide.tobytes())
                    continue
            parts[at] = self._part(leaf, value, weight, step)
        codes, numbers = b"".join(all_codes), b"".join(all_numbers)
        self.load += len(numbers) + _PART * len(parts)
        return codes, numbers, weight if one_weight else None, step, parts

    def _part(self, leaf: Leaf, value: Any, weight: Weight, step: int) -> Part:
        if leaf.address[1] != NUMBER:
            text = Newest(snapshot(leaf.name, value), step, THIS_WORKER, 0, 1)
            return dict.fromkeys(leaf.keys if leaf.address[1] == TEXT else (), text), 0
        array, partials, nans = as_array(repr(leaf.name), value), {}, 0
        for slot, key in leaf.keys.items():
            partial, skipped = summarise(leaf.name, key.reducer, array, weight, step)
            nans = max(nans, skipped)
            if not key.reducer._is_built_in():  # Merged at once, so that this call is what raises.
                self._standing.check_rows(key, partial)
                earlier = self._ledger.partials.get(slot, key.reducer.empty())
                self.partials[slot] = merged(key, [earlier, partial])
                continue
            width = 1 if key.traits.form is Form.VALUES else math.prod(array.shape[1:])
            if array.ndim > 1 or skipped < array.size:
                self.check_rows(key, array.shape[1:])
            partials[slot] = partial
            self.load += 8 * int(min(array.size, key.traits.keeps * max(width, 1)))
        return partials, nans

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
